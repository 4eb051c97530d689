"""The operator of a fleet on Kubernetes, which the Helm chart runs beside its members.

`loop` repeats one round. It reads the members' pods (`pods`), has `issuer` keep the Secrets and the
members' certificates current, asks `policy` whether the fleet should change, and makes that change
through `ControlPlane`, as a person would.

`member_key` runs in each member's pod before its server starts. The member's key never leaves that
pod, and only the controller has the CA's.
"""
