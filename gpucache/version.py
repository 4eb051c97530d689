"""The release's version number. The build reads it from this file."""

VERSION = "0.1.0"
