"""The environment variables that name a proxy: the caller's, which stay outside, and the ones that the agent gets."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from governor._policy.hosts import proxy_port

_URLS = (b"http_proxy", b"https_proxy", b"all_proxy")
_JAVA = b"JAVA_TOOL_OPTIONS"
# Without these, Maven 3.9 and Maven 4 ignore Java's proxy settings.
_FOR_MAVEN = (
    b"-Daether.connector.http.useSystemProperties=true",
    b"-Daether.transport.apache.useSystemProperties=true",
)
_JAVA_OTHERS = (b"JDK_JAVA_OPTIONS", b"_JAVA_OPTIONS", b"JAVA_OPTS", b"MAVEN_OPTS", b"GRADLE_OPTS")


def callers_proxies(env: Mapping[bytes, bytes]) -> dict[str, str]:
    names = [spelling for name in (*_URLS, b"no_proxy") for spelling in (name, name.upper())]
    return {name.decode(): env[name].decode(errors="replace") for name in names if env.get(name)}


def with_proxy(
    env: Mapping[bytes, bytes], host_ports: Collection[int], chosen: Mapping[bytes, bytes]
) -> dict[bytes, bytes]:
    """The agent's environment. An inherited proxy is out of its reach, and that setting may hold a password.

    One that the caller has `chosen` for this agent is kept, since it may be on one of `host_ports`.
    """
    port = proxy_port(host_ports)
    url = b"http://127.0.0.1:%d" % port
    result = {name: value for name, value in env.items() if not name.lower().endswith(b"_proxy")}
    for name in (_JAVA, *_JAVA_OTHERS):
        if b"proxy" in result.get(name, b"").lower():
            result[name] = b" ".join(word for word in result[name].split() if not _sets_javas_proxy(word))
    for name in _URLS:
        result[name] = result[name.upper()] = url
    result[b"no_proxy"] = result[b"NO_PROXY"] = b"localhost,127.0.0.1,::1,0.0.0.0"
    result[b"YARN_HTTP_PROXY"] = result[b"YARN_HTTPS_PROXY"] = url
    result[b"NODE_USE_ENV_PROXY"] = b"1"
    java = [b"-D%s.proxyHost=127.0.0.1 -D%s.proxyPort=%d" % (scheme, scheme, port) for scheme in (b"http", b"https")]
    result[_JAVA] = b" ".join([result.get(_JAVA, b""), *java, *_FOR_MAVEN]).strip()
    return result | {name: value for name, value in chosen.items() if name.lower().endswith(b"_proxy")}


def _sets_javas_proxy(option: bytes) -> bool:
    return option.lower().startswith((b"-dhttp.proxy", b"-dhttps.proxy", b"-dhttp.nonproxy", b"-dsocksproxy"))
