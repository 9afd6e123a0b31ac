"""Each service's options."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from kvbus import limits
from kvbus.config import options as parse
from kvbus.config.options import Options, option
from kvbus.config.settings import BusSettings, Settings
from kvbus.errors import UsageError
from kvbus.services import devices

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYNTHETIC = "synthetic"


def _http_port(default: int) -> Any:
    return option(default, parse.count(0, 65535), "The HTTP port; 0 picks one.")


def _http_urls(what: str, value: Any) -> tuple[str, ...]:
    urls = parse.words(what, value)
    for url in urls:
        try:
            parts = urlsplit(url)
            usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            usable = False
        if "@" in url:
            raise UsageError(f"a URL in {what} has a login; give engine_api_key instead")
        if not usable:
            raise UsageError(f"{what} must be URLs like http://10.0.0.5:30000, not {url!r}")
    return tuple(url.rstrip("/") for url in urls)


@dataclass(frozen=True, kw_only=True)
class ServiceSettings(Options):
    """What every service takes: its HTTP address, its grace period and its log."""

    http_host: str = option("127.0.0.1", parse.word, "The address to serve HTTP on.")
    http_port: int = _http_port(0)
    grace_period: float = option(
        30.0, parse.seconds_or_zero, "Seconds that running requests get after SIGTERM."
    )
    log_level: str = option(
        "info",
        parse.one_of("debug", "info", "warning", "error"),
        "`debug`, `info`, `warning` or `error`.",
    )
    log_format: str = option("json", parse.one_of("json", "text"), "`json` or `text`.")


@dataclass(frozen=True, kw_only=True)
class WorkerSettings(ServiceSettings, Settings):
    """A prefill or decode worker's options, with all those of its manager."""

    name: str | None = option(None, limits.name, "The instance's name. Default: a random one.")
    model: str = option(MODEL, parse.text, "A Hugging Face hub name, a folder, or `synthetic`.")
    device: str = option(
        devices.HOST, devices.parse, "Where the model and its pool are: `cpu`, `cuda` or `cuda:N`."
    )
    page_size: int = option(16, parse.count(1), "Tokens in a page.")
    pool_tokens: int = option(16384, parse.count(1), "Tokens that the pool holds.")
    cache_tokens: int | None = option(
        None, parse.count(0), "The most tokens that stay for later requests. Default: the pool's."
    )
    cache_lease: float = option(
        600.0, parse.seconds, "Seconds that they stay after their last use."
    )
    chunk_tokens: int = option(
        256, parse.count(1), "Tokens that prefill computes before it sends, rounded up to pages."
    )
    max_requests: int = option(64, parse.count(1, limits.OPEN_ROOMS), "Requests served at once.")
    max_loras: int = option(8, parse.count(1), "LoRAs in memory. Others are loaded when asked for.")
    max_sessions: int = option(1024, parse.count(1), "Sessions that may be open.")

    def manager_options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in Settings.__dataclass_fields__}


@dataclass(frozen=True, kw_only=True)
class GatewaySettings(ServiceSettings, BusSettings):
    """The gateway's options: whom it serves, and which servers it fronts."""

    http_port: int = _http_port(8000)
    api_key: str | None = option(None, parse.text, "The key that clients must show.", secret=True)
    max_requests: int = option(1024, parse.count(1), "Requests served at once.")
    retries: int = option(2, parse.count(0, 16), "Further pairs to try when a hand-off fails.")
    worker_timeout: float = option(
        10.0, parse.seconds, "Seconds of silence that mean a worker is lost."
    )
    client_timeout: float = option(
        30.0, parse.seconds, "Seconds for a client to send its body, or to take a write."
    )
    body_memory: int = option(
        512 << 20, parse.size(0, 1 << 40), "Bytes that the bodies of all open requests may take."
    )
    local_prefill_tokens: int = option(
        0, parse.count(0), "A vLLM decode computes up to so many uncached tokens with no prefill."
    )
    engine: str = option(
        "kvbus",
        parse.one_of("kvbus", "sglang", "vllm"),
        "`sglang` or `vllm` for listed servers, or to leave out kvbus's workers.",
    )
    prefill_urls: tuple[str, ...] = option(
        (), _http_urls, "An engine's prefill servers. Default: found over NATS."
    )
    decode_urls: tuple[str, ...] = option((), _http_urls, "Its decode servers, likewise.")
    engine_api_key: str | None = option(None, parse.text, "Those servers' key.", secret=True)

    def __post_init__(self) -> None:
        if self.engine == "kvbus" and (self.prefill_urls or self.decode_urls):
            raise UsageError("prefill_urls and decode_urls need an engine: sglang or vllm")
        if bool(self.prefill_urls) != bool(self.decode_urls):
            raise UsageError(
                f"engine {self.engine} needs both prefill_urls and decode_urls, or neither"
            )


@dataclass(frozen=True, kw_only=True)
class MetricsSettings(ServiceSettings, BusSettings):
    """The metrics service's options."""

    http_port: int = _http_port(9400)
    series_expiry: float = option(
        120.0, parse.seconds, "Seconds that a departed rank's counters stay, to be scraped."
    )
    sum_ranks: bool = option(
        False, parse.switch, "Serve each instance's sums in place of its ranks' series."
    )


SERVICES: dict[str, type[ServiceSettings]] = {
    "prefill": WorkerSettings,
    "decode": WorkerSettings,
    "gateway": GatewaySettings,
    "metrics": MetricsSettings,
}
