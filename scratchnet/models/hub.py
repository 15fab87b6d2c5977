"""Downloads from the Hugging Face hub, whose client is imported only when it is needed."""

import hashlib
from pathlib import Path

from scratchnet.errors import InputError

# Upper bounds on the client's timeouts, which it reads from the environment. A socket rejects a
# timeout of more than 2**31 milliseconds.
_MAX_ETAG_TIMEOUT_SECONDS = 60
_MAX_DOWNLOAD_TIMEOUT_SECONDS = 300


def fetch_hub_file(repository: str, filename: str, remedy: str) -> Path:
    """Return the path of `filename` of `repository` in the hub's cache.

    A cached file needs no network. If the download fails, raise an `InputError` that ends in
    `remedy`.
    """
    import huggingface_hub as hub

    try:
        if isinstance(cached := hub.try_to_load_from_cache(repository, filename), str):
            return Path(cached)
        _configure_client()
        etag = _request_etag(hub.hf_hub_url(repository, filename))
        path = _download_file(repository, filename)
    except Exception as error:  # the client's HTTP library, and so its errors, vary by release
        raise InputError(f"{repository}: {_describe_error(error, filename)}; {remedy}") from error
    # The client checks only the size. A large file's ETag is its SHA-256.
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if len(etag) == len(digest) and etag != digest:
        path.resolve().unlink()
        path.unlink(missing_ok=True)  # the cache's link to it
        raise InputError(f"{repository}: the download was damaged, and is deleted; {remedy}")
    return path


def _configure_client() -> None:
    """Disable telemetry and bound the timeouts. These constants override a call's arguments."""
    from huggingface_hub import constants

    constants.HF_HUB_DISABLE_TELEMETRY = True
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_ETAG_TIMEOUT_SECONDS)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(
        constants.HF_HUB_DOWNLOAD_TIMEOUT, _MAX_DOWNLOAD_TIMEOUT_SECONDS
    )


def _request_etag(url: str) -> str:
    """Return the ETag of `url`, or "" if it has none.

    The client's retries cover connection errors too, which would delay the error on an offline
    machine by half a minute. So they are enabled only after the hub has responded.
    """
    from huggingface_hub import constants, get_hf_file_metadata
    from huggingface_hub.errors import HfHubHTTPError

    timeout = constants.HF_HUB_ETAG_TIMEOUT
    try:
        metadata = get_hf_file_metadata(url, timeout=timeout)
    except HfHubHTTPError:
        metadata = get_hf_file_metadata(url, timeout=timeout, retry_on_errors=True)
    return metadata.etag or ""


def _download_file(repository: str, filename: str) -> Path:
    """Download `filename` of `repository` to the cache, and return its path.

    The client retries a server error on every request but the file's GET, so that is done here.
    """
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import HfHubHTTPError

    try:
        return Path(hf_hub_download(repository, filename))
    except HfHubHTTPError as error:
        if not error.response.is_server_error:
            raise
    return Path(hf_hub_download(repository, filename))


def _describe_error(error: Exception, filename: str) -> str:
    """Return the cause of a failed download, as a clause for the user."""
    from huggingface_hub.errors import HfHubHTTPError, OfflineModeIsEnabled

    if isinstance(error, OfflineModeIsEnabled):
        return "it isn't in the Hugging Face cache, and HF_HUB_OFFLINE forbids a download"
    if isinstance(error, HfHubHTTPError):
        return f"the Hugging Face hub didn't serve {filename} (HTTP {error.response.status_code})"
    detail = str(error).strip().partition("\n")[0] or type(error).__name__
    return f"it can't be fetched from the Hugging Face hub ({detail})"
