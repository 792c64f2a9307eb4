from tests.minio import minio_url  # noqa: F401
from tests.stores import any_url, bare_url, gcs_url, s3_url  # noqa: F401
