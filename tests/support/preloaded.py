"""What the process behind `forked` imports once, for all its children."""

import gc

import boto3  # noqa: F401
import pytest  # noqa: F401 - each child imports its parent's main module, which may be pytest

import gpucache.cli.main
import gpucache.cli.server
import gpucache.server.monitoring.http
import gpucache.server.monitoring.metrics  # noqa: F401
import tests.support.forked
import tests.support.server_faults
import tests.support.server_process  # noqa: F401

gc.freeze()  # so that a child's collector does not touch, and thereby copy, these pages
