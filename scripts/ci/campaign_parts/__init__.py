"""The parts of `scripts/ci/campaign.py`."""
