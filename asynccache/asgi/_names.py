"""What each header, cookie and query parameter of a request means to a shared cache.

No list of the names that identify a client can be complete, so these lists are of harmless ones.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from fnmatch import translate
from typing import Final, TypedDict

from asynccache.asgi._protocol import METHOD_OVERRIDES, texts

# Roles. They are plain numbers, since every hit compares one for each header.
UNKEYED: Final = 0
"""The application gets it, and the key does not have it."""
IGNORED: Final = 1
"""Neither the key nor the application has it."""
KEYED: Final = 2
CREDENTIAL: Final = 3
"""It bypasses the cache, unless a user is named. Then it is in the key."""
USERS: Final = 4
"""A credential that the rule's `user` accounts for."""
URL: Final = 5
"""An application may take it for part of the URL."""
PARTLY_KEYED: Final = 6
"""The key has what `KEYED_PARTS` finds in it."""
COOKIE: Final = 7
CODINGS: Final = 8
CONDITION: Final = 9
CONTENT: Final = 10
"""It describes the request's body."""
CACHE_CONTROL: Final = 11
FOR_THE_ORIGIN: Final = 12
HOST: Final = 13

_FIXED_HEADERS = {
    b"host": HOST,
    b"cookie": COOKIE,
    b"accept-encoding": CODINGS,
    b"cache-control": CACHE_CONTROL,
    **dict.fromkeys((b"if-none-match", b"if-modified-since"), CONDITION),
    **dict.fromkeys((b"content-length", b"transfer-encoding"), CONTENT),
    **dict.fromkeys((b"content-type", b"content-encoding"), CONTENT),
    **dict.fromkeys((b"range", b"if-match", b"if-unmodified-since"), FOR_THE_ORIGIN),
}
"""The cache itself acts on these, so no option changes their roles."""

_URL_HEADERS = """
    x-forwarded-host x-forwarded-port x-forwarded-prefix x-forwarded-proto x-forwarded-scheme
    x-forwarded-ssl x-original-url x-rewrite-url x-script-name x-scheme cf-visitor
    x-forwarded-server cloudfront-forwarded-proto fastly-ssl fly-forwarded-port fly-forwarded-proto
    fly-forwarded-ssl
"""

KEYED_PARTS = {
    b"forwarded": re.compile(rb"(?:host|proto)=[^;,\n]*", re.IGNORECASE),
    # Services pass a tenant or a user in it. Sentry's members only describe the trace.
    b"baggage": re.compile(rb"(?:^|,)\s*+(?!sentry-)([^,]+)"),
}

_STANDARD = """
    accept accept-charset accept-language connection date expect http2-settings if-range keep-alive
    max-forwards pragma priority proxy-connection referer te upgrade user-agent via
"""
_BROWSERS = """
    alt-used device-memory dnt downlink dpr early-data ect purpose rtt save-data sec-ch-*
    sec-fetch-* sec-gpc sec-purpose sec-speculation-tags upgrade-insecure-requests viewport-width
    width x-client-data x-moz x-purpose x-user-agent postman-token
"""
_PROXIES = """
    x-forwarded-for x-original-forwarded-for x-real-ip x-client-ip true-client-ip cdn-loop
    cf-connecting-ip cf-connecting-ipv6 cf-ray x-amz-cf-id fastly-client fastly-client-ip fastly-ff
    x-timer x-varnish akamai-origin-hop fly-client-ip fly-region
    fly-request-id do-connecting-ip rndr-id x-vercel-id x-vercel-forwarded-for x-azure-clientip
    x-azure-ref x-azure-socketip x-arr-log-id x-appgw-trace-id x-envoy-attempt-count
    x-envoy-decorator-operation x-envoy-expected-rq-timeout-ms x-envoy-external-address
    x-request-start x-queue-start connect-time total-route-time
"""
_TRACING = """
    traceparent tracestate b3 x-b3-* uber-trace-id ot-tracer-* x-ot-span-context
    x-request-id x-correlation-id x-trace-id request-id correlation-id request-context
    x-amzn-trace-id x-cloud-trace-context sentry-trace x-datadog-* newrelic x-newrelic-id
    x-newrelic-transaction elastic-apm-traceparent x-dynatrace x-instana-[lst] x-honeycomb-trace
    sw8 x-kong-request-id
"""
_HARMLESS_HEADERS = (_STANDARD + _BROWSERS + _PROXIES + _TRACING).split()

_CREDENTIAL_HEADERS = re.compile(
    rb"cookie|auth(?!or$|ority)|token|api[-_]?key|(?:^|[-_])key$|jwt|session|secret|password"
    rb"|credential|signature|client[-_]?cert|principal|^(?:x[-_].*|remote[-_])?user(?![-_]agent)"
)
"""Matches `Authorization`, and the likes of `X-API-Key` and `X-Forwarded-User`."""

_HARMLESS_COOKIES = """
    _ga _ga_* _gid _gat _gat_* _gac_* _gcl_* _dc_gtm_* __utm? __gads __gpi __eoi _fbp _fbc _hj[A-Z]*
    _hjid _clck _clsk _uetsid _uetvid _pk_id* _pk_ses* _pk_ref* ajs_anonymous_id ajs_user_id
    ajs_group_id AMP_MKTG_* AMP_[0-9a-f][0-9a-f][0-9a-f][0-9a-f]*
    amp_[0-9a-f][0-9a-f][0-9a-f][0-9a-f]* mp_*_mixpanel ph_*_posthog __hstc __hssc __hssrc
    hubspotutk _ttp _tt_enable_cookie _pin_unauth _rdt_uuid _scid _ym_* AMCV_* AMCVS_* s_cc s_sq
    _dd_s ai_user ai_session __stripe_mid __stripe_sid __cf_bm _cfuvid cf_clearance AWSALB
    AWSALBCORS AWSALBTG AWSALBTGCORS
"""
"""Those that analytics scripts keep for themselves, and then those of CDNs and load balancers."""

_MOST_REMEMBERED = 2048
_LONGEST_REMEMBERED = 100
_NAME = re.compile(r"[^\s;=:,]+")


class NameOptions(TypedDict, total=False):
    ignore_headers: Iterable[str]
    ignore_cookies: Iterable[str]
    ignore_query: Iterable[str]
    key_headers: Iterable[str]
    key_cookies: Iterable[str]
    key_query: Iterable[str]


Names = dict[str, list[str]]
"""Checked options, each with its patterns."""


def check_names(options: NameOptions, **more: Iterable[str]) -> Names:
    if unknown := options.keys() - NameOptions.__annotations__.keys():
        known = ", ".join(NameOptions.__annotations__)
        raise TypeError(f"There is no option {min(unknown)!r}. Those that list names are: {known}")
    given: dict[str, Iterable[str]] = {**options, **more}  # type: ignore[dict-item]
    names = {option: texts(option, patterns) for option, patterns in given.items()}
    for option, patterns in names.items():
        kind = option.partition("_")[2]
        if kind == "headers":
            patterns[:] = map(str.lower, patterns)
        for pattern in patterns if kind != "query" else ():
            if not _NAME.fullmatch(pattern):
                raise ValueError(f"Each of {option} must be one name, not {pattern!r}")
            if kind == "headers" and pattern.encode() in _FIXED_HEADERS:
                raise ValueError(
                    f"{option} cannot have {pattern!r}, which the cache handles itself"
                    + f". List cookies in {option.replace(kind, 'cookies')}" * (pattern == "cookie")
                )
    for kind in ("headers", "cookies", "query"):
        if both := {*names.get(f"key_{kind}", ())} & {*names.get(f"ignore_{kind}", ())}:
            raise ValueError(f"{min(both)!r} is in both key_{kind} and ignore_{kind}")
    return names


class Roles(dict[bytes, int]):
    """The role of each name: the first whose test it passes. Recent answers are remembered."""

    def __init__(self, tests: list[tuple[Callable[[bytes], object], int]], otherwise: int) -> None:
        self._tests = tests
        self._otherwise = otherwise
        self.left_out: set[bytes] = set()
        """Recent names that are not in the key, as most are not. A set is quicker to ask."""

    def __missing__(self, name: bytes) -> int:
        role = next((role for test, role in self._tests if test(name)), self._otherwise)
        if len(self) >= _MOST_REMEMBERED:
            self.clear()
            self.left_out.clear()
        if len(name) <= _LONGEST_REMEMBERED:
            self[name] = role
            if role in (UNKEYED, IGNORED):
                self.left_out.add(name)
        return role


class Keying:
    """The roles on one route."""

    def __init__(self, *layers: Names) -> None:
        """An earlier layer of options overrules a later one, and any overrules the defaults."""
        headers = [(_any_of([name.decode()], re.I), role) for name, role in _FIXED_HEADERS.items()]
        headers += _chosen(layers, "headers", re.I)
        headers += [
            (lambda name: name.lower() in KEYED_PARTS, PARTLY_KEYED),
            (_any_of([*_URL_HEADERS.split(), *map(bytes.decode, METHOD_OVERRIDES)], re.I), URL),
            (_any_of(_HARMLESS_HEADERS, re.I), UNKEYED),
            (lambda name: _CREDENTIAL_HEADERS.search(name.lower()), CREDENTIAL),
        ]
        self.headers = Roles(headers, KEYED)
        cookies = [*_chosen(layers, "cookies"), (_any_of(_HARMLESS_COOKIES.split()), IGNORED)]
        self.cookies = Roles(cookies, CREDENTIAL)
        self.query: Roles | None = None
        """None where the whole query is keyed."""
        if query := _chosen(layers, "query"):
            only = any("key_query" in layer for layer in layers)
            self.query = Roles(query, IGNORED if only else KEYED)
        self.accounts = any(it.get("user_headers") or it.get("user_cookies") for it in layers)
        """The rule says which credentials its `user` accounts for."""


def _chosen(
    layers: Sequence[Names], kind: str, flags: int = 0
) -> list[tuple[Callable[[bytes], object], int]]:
    return [
        (_any_of(layer[f"{verb}_{kind}"], flags), role)
        for layer in layers
        for verb, role in [("key", KEYED), ("user", USERS), ("ignore", IGNORED)]
        if f"{verb}_{kind}" in layer
    ]


def _any_of(patterns: list[str], flags: int = 0) -> Callable[[bytes], object]:
    """Tests a name against patterns such as `utm_*`."""
    source = "|".join(map(translate, patterns)) or "(?!)"
    return re.compile(source.encode(), flags).match
