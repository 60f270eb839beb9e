"""What a gateway is started with: the name, default, range and help of each setting, and the checks between them.

`tokentape serve` takes its flags from here, so a new field with a `Flag` is a new flag and a new environment variable.
Every run of `tokentape` imports this module. To keep `--help` quick, it loads pydantic only when settings are made.
"""

import ipaddress
import json
import math
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args, get_origin, get_type_hints

from gateway.errors import InvalidFlag, InvalidRequest, SetupError
from gateway.logs import LogFormat
from recorder.errors import check_key

STORE = Path("tape")
HOST = "127.0.0.1"
PORT = 8400
TINKER = "tinker:"
TINKER_WEIGHTS = "tinker://"
ENGINE_TIMEOUT = 3600.0
ENGINE_PATIENCE = 600.0
MAX_RUNNING_TURNS = 10_000
LONGEST_HOLD = 240.0  # Harnesses that state no timeout give up after 300 seconds, or later.

_HEADER_NAME = r"[A-Za-z0-9_-]+"
_HELPER_KEY = "TOKENTAPE_HELPER_KEY_"


def helper_key_variable(name: str) -> str:
    """The environment variable that holds a helper's key."""
    return _HELPER_KEY + re.sub("[^A-Z0-9]", "_", name.upper())


def helper_keys_from_environment() -> dict[str, str]:
    """Every helper's key, by the name of its variable."""
    return {name: key for name, key in os.environ.items() if name.startswith(_HELPER_KEY)}


@dataclass(frozen=True, slots=True)
class Flag:
    """Marks a field of `GatewaySettings` as one that users may set.

    Args:
        help: What `tokentape serve --help` says about it.
        least: The smallest value that a number may have.
        most: The largest. It needs `least` too.
        name: As a keyword argument, such as `admin_key`. `FLAGS` fills in the field's, unless it has another.
        field: The field's name, which `FLAGS` fills in.
        type: The field's type, likewise.
    """

    help: str
    least: float | None = None
    most: float = math.inf
    name: str = ""
    field: str = ""
    type: Any = None

    @property
    def spelling(self) -> str:
        """Its name on the command line and in errors, such as `--admin-key`."""
        return "--" + self.name.replace("_", "-")

    @property
    def range(self) -> str:
        """The allowed values in words, if it has a `least`."""
        return f"at least {self.least}" if self.most == math.inf else f"from {self.least} to {self.most}"

    def parse(self, value: Any) -> Any:
        """Read the text of a JSON object or of several values. Anything else is left for pydantic to convert."""
        container = get_origin(self.type)
        if container is dict and isinstance(value, str):
            return json_object(value, self.spelling)
        if container is tuple and isinstance(value, str | None):
            return (value or "").split()
        if container is tuple and isinstance(value, Mapping):
            return [f"{name}={each}" for name, each in value.items()]
        if self.type == str | None and isinstance(value, os.PathLike):
            return os.fspath(value)
        return value


@dataclass(frozen=True, slots=True, kw_only=True)
class GatewaySettings:
    """The settings of one gateway, whether it is served or embedded. Making it raises SetupError if one is wrong."""

    model: Annotated[str, Flag("A Hugging Face name or a folder, for the tokenizer and chat template.")]
    engines: Annotated[
        tuple[str, ...],
        Flag("SGLang's or vLLM's URL, or tinker:MODEL; repeat it for a pool. By default: embedded.", name="engine"),
    ] = ()
    backend: Annotated[str | None, Flag("sglang or vllm. By default the engine is asked.")] = None
    helpers: Annotated[
        tuple[str, ...],
        Flag(
            "NAME=URL: an OpenAI-compatible server that answers for the model NAME, which is never trained. "
            "Repeatable. Its key is read from TOKENTAPE_HELPER_KEY_<NAME>.",
            name="helper",
        ),
    ] = ()
    helper_keys: dict[str, str] = field(default_factory=helper_keys_from_environment, repr=False)

    store: Annotated[Path, Flag("The folder to record into.")] = STORE
    shard: Annotated[
        int | None, Flag("The store's shard to take, and go on with. By default its last, or a free one.", least=0)
    ] = None
    take_over: Annotated[
        bool, Flag("Take a shard that another host left open. Be sure that its gateway there has ended.")
    ] = False
    fsync: Annotated[bool, Flag("Make each turn survive power loss too, before its reply.")] = True
    archive: Annotated[
        str | None, Flag("Copy finished sessions, as Parquet, to this folder or URI, such as s3://bucket/run.")
    ] = field(default=None, repr=False)

    host: Annotated[str, Flag("Beyond loopback, --admin-key is needed.")] = HOST
    port: Annotated[int, Flag("0 takes a free one.", least=0, most=65535)] = PORT
    advertise: Annotated[
        str | None, Flag("The host or URL at which agents reach the gateway, if not the trainer's.")
    ] = None
    admin_key: Annotated[str | None, Flag("The key of the control routes.")] = field(default=None, repr=False)
    session_header: Annotated[
        str | None, Flag("Without --admin-key: a header, such as X-Session-ID, that picks the session under /v1.")
    ] = None

    workers: Annotated[int, Flag("How many processes serve turns, on the ports after --port.", least=1)] = 1
    ray: Annotated[bool, Flag("Run the workers as actors on the running Ray cluster.")] = False

    session_defaults: Annotated[
        dict[str, Any], Flag("Settings for sessions that don't give them, as in POST /sessions.")
    ] = field(default_factory=dict)
    family: Annotated[
        str | None, Flag("The model's family, or module:attribute for your own. By default: detected.")
    ] = None
    chat_template: Annotated[Path | None, Flag("A Jinja file to use instead of the model's template.")] = None
    context_length: Annotated[
        int | None, Flag("Instead of the model's. A smaller one of the engine's still holds.", least=2)
    ] = None

    engine_key: Annotated[str | None, Flag("The engines' API key.")] = field(default=None, repr=False)
    labels: Annotated[dict[str, str], Flag("Your own labels, for each turn's provenance.")] = field(
        default_factory=dict
    )
    engine_timeout: Annotated[float, Flag("Seconds that one call may stay silent; 0 for no limit.", least=0)] = (
        ENGINE_TIMEOUT
    )
    engine_patience: Annotated[
        float, Flag("Seconds that a call is held while no engine can serve, not counting pauses.", least=0)
    ] = ENGINE_PATIENCE

    scheduler: Annotated[
        Literal["on", "off"], Flag("on: sessions wait for room in the engines' caches. off: none does.")
    ] = "on"
    kv_tokens: Annotated[
        int | None, Flag("The tokens that one engine's KV cache holds. By default the engine is asked.", least=1)
    ] = None
    longest_hold: Annotated[float, Flag("Seconds that a request may wait for room in a cache.", least=0)] = LONGEST_HOLD

    keep_alive: Annotated[
        float, Flag("Seconds before a waiting stream's status line, and between its keep-alives.", least=0)
    ] = 10.0
    drain_timeout: Annotated[float, Flag("Seconds that running turns get after SIGTERM.", least=0)] = 30.0
    max_open_sessions: Annotated[int, Flag("Further sessions get a 503.", least=1)] = 100_000
    max_running_turns: Annotated[int, Flag("Replies sampled at once. Further ones wait.", least=1)] = MAX_RUNNING_TURNS
    max_body_mib: Annotated[int, Flag("The largest request body. About 300 screenshots fill 64 MiB.", least=1)] = 64
    log_format: Annotated[LogFormat, Flag("text or json.")] = "text"

    device: Annotated[str | None, Flag("Embedded engine: cpu or cuda. By default a GPU, if any.")] = None
    dtype: Annotated[
        str | None, Flag("Embedded engine: by default float32 on a CPU, and the model's own on a GPU.")
    ] = None
    seed: Annotated[int | None, Flag("Embedded engine: the seed of its sampler.")] = None

    @property
    def has_workers(self) -> bool:
        """Whether turns are served by other processes than the coordinator's."""
        return self.workers > 1 or self.ray

    @property
    def helper_urls(self) -> dict[str, str]:
        """The address of each helper, by the name of its model."""
        return dict(helper.split("=", 1) for helper in self.helpers)

    @classmethod
    def from_flags(cls, flags: Mapping[str, Any]) -> Self:
        """Make settings from what a user gave on the command line, in the environment or to `Recorder.embedded`.

        Args:
            flags: Values under the names that `FLAGS` has, such as `admin_key`. Each is a Python value or its text.
        """
        from pydantic import TypeAdapter, ValidationError

        from gateway.options import explain

        values = {}
        for name, value in flags.items():
            if name not in FLAGS:
                raise SetupError(f"There is no setting {name!r}. There are: {', '.join(sorted(FLAGS))}.")
            values[FLAGS[name].field] = FLAGS[name].parse(value)
        try:
            return TypeAdapter(cls).validate_python(values)
        except ValidationError as error:
            spellings = {flag.field: flag.spelling for flag in FLAGS.values()}
            problems = error.errors()
            for problem in problems:
                field_name, *inside = problem["loc"]
                problem["loc"] = (spellings[str(field_name)], *inside)
            raise SetupError(explain(problems)) from None

    def __post_init__(self) -> None:
        for flag in FLAGS.values():
            value = getattr(self, flag.field)
            if None not in (value, flag.least) and not flag.least <= value <= flag.most:  # A NaN is in no range.
                raise InvalidFlag(f"{flag.spelling} has to be {flag.range}, not {value}.")
        check_admin_key(self.host, self.admin_key)
        self._check_session_header()
        self._check_engines()
        self._check_helpers()
        self._check_workers()
        self._check_session_defaults()

    def _check_session_header(self) -> None:
        if self.session_header is None:
            return
        if not re.fullmatch(_HEADER_NAME, self.session_header):
            raise InvalidFlag("--session-header has to be the name of a header, such as X-Session-ID.")
        if self.admin_key:
            raise SetupError("With --admin-key only a session's key picks it, so --session-header can't be given too.")
        if self.has_workers:
            raise SetupError("--session-header needs one gateway. With --workers or --ray, each has its own address.")

    def _check_engines(self) -> None:
        for url in self.engines:
            check_engine_address(url)
        distinct_engines = set(map(engine_url, self.engines))
        if len(distinct_engines) < len(self.engines):
            raise SetupError("The same --engine is given twice.")
        if not all(isinstance(value, str) for value in self.labels.values()):
            raise SetupError("The values of --labels have to be strings.")
        if self.backend and not self.engines:
            raise SetupError("--backend says what kind of server --engine is. Give both, or neither.")
        if self.engines and (self.device or self.dtype or self.seed is not None):
            raise SetupError("--device, --dtype and --seed are for the embedded engine, which --engine replaces.")

    def _check_helpers(self) -> None:
        """No error repeats an address, which may hold a key."""
        if not all(re.fullmatch(r"[^=\s]+=https?://[^@?#\s]+", helper) for helper in self.helpers):
            raise InvalidFlag(
                "--helper is NAME=URL, such as judge=http://127.0.0.1:8001/v1, with no password or query. "
                f"Its key goes into {_HELPER_KEY}<NAME>."
            )
        if len(self.helper_urls) < len(self.helpers):
            raise SetupError("Two --helper have the same name.")
        if self.model in self.helper_urls:
            raise SetupError(f"The --helper {self.model} would answer for the policy too. Serve it under another name.")
        for name, key in self.helper_keys.items():
            check_key(key, name)

    def _check_workers(self) -> None:
        if not self.has_workers:
            return
        if not self.engines:
            raise SetupError("--workers above 1, or --ray, needs an --engine. Workers can't share the embedded one.")
        if not self.advertise or "{replica}" in self.advertise:
            return
        # A bare host will do for local workers, which differ only in their ports.
        if self.ray or "://" in self.advertise:
            raise SetupError("Each worker has an address of its own, so --advertise needs a URL with {replica} in it.")

    def _check_session_defaults(self) -> None:
        from gateway.options import NewSession

        if "id" in self.session_defaults:
            raise SetupError("--session-defaults can't hold an id, since each session has its own.")
        try:
            NewSession.over(self.session_defaults, {})
        except InvalidRequest as error:
            raise SetupError(f"--session-defaults: {error}") from None


def _find_flags() -> Iterator[Flag]:
    for name, annotation in get_type_hints(GatewaySettings, include_extras=True).items():
        if get_origin(annotation) is Annotated:
            kind, flag = get_args(annotation)
            yield replace(flag, name=flag.name or name, field=name, type=kind)


FLAGS = {flag.name: flag for flag in _find_flags()}
"""Every setting that users may set, by its name, in the order in which `tokentape serve --help` lists them."""


def json_object(text: str, option: str) -> dict[str, Any]:
    """Parse the text of a flag that takes a JSON object. `option` names that flag in the error."""
    try:
        value = json.loads(text)
    except ValueError as error:
        raise InvalidFlag(f"{option} isn't JSON: {error}.") from None
    if not isinstance(value, dict):
        raise InvalidFlag(f"{option} has to be a JSON object.")
    return value


def flags_from_environment() -> dict[str, Any]:
    """Collect the `TOKENTAPE_<FLAG>` variables that aren't empty, in the form that `from_flags` takes."""
    return {name: value for name in FLAGS if (value := os.environ.get(f"TOKENTAPE_{name.upper()}"))}


def engine_url(url: str) -> str:
    """The one spelling of an engine's address, by which the pool knows it."""
    return url.rstrip("/").removesuffix("/v1")


def check_engine_address(url: str) -> None:
    """Refuse an address that can't be called, or that can't be recorded."""
    if not url.startswith(("http://", "https://", TINKER)):
        raise SetupError(f"The engine's address must start with http:// or https://, or be tinker:MODEL: {url!r}.")
    if "@" in url:
        raise SetupError("An engine's address is recorded, so it can't hold a password. Give --engine-key.")


def check_admin_key(host: str, admin_key: str | None) -> None:
    """Refuse a key that nobody could present, and the lack of one where other machines can connect."""
    check_key(admin_key, "The admin key")
    if not admin_key and not is_loopback(host):
        raise SetupError(f"Listening on {host} would let anyone read and score sessions. Set --admin-key.")


@lru_cache(maxsize=16)  # Without an admin key, every request's host is looked at.
def is_loopback(host: str) -> bool:
    """Whether only this machine can reach a host. No name but `localhost` counts, since none is looked up."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
