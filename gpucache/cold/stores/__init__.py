"""The object stores that can hold a cold tier. Their calls block, so worker threads make them.

`interface` defines `Adapter`, and `opening` picks one by location: `directory` or `s3`. For S3,
boto3 builds, signs and parses the requests, and `s3_transport` sends them over `s3_connections`,
which keep each call's total deadline.
"""
