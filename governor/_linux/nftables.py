"""The netlink requests for the one packet rule that Governor needs. The numbers are those of `nf_tables.h`."""

from __future__ import annotations

import socket
import struct

from governor._linux.netlink import ACKNOWLEDGE, APPEND, CREATE, Request, attribute, nested, text

_BATCH_BEGIN, _BATCH_END = 16, 17
_NFTABLES = 10
_NEW_TABLE, _NEW_CHAIN, _NEW_RULE = 0, 3, 6
_IPV4_AND_IPV6 = 1
_TABLE = "governor"
_CHAIN = "gateway"

_TABLE_NAME = 1
_CHAIN_TABLE, _CHAIN_NAME, _CHAIN_HOOK, _CHAIN_TYPE = 1, 3, 4, 7
_HOOK_NUMBER, _HOOK_PRIORITY = 1, 2
_BEFORE_ROUTING = 0
_RULE_TABLE, _RULE_CHAIN, _RULE_EXPRESSIONS = 1, 2, 4
_LIST_ELEMENT, _EXPRESSION_NAME, _EXPRESSION_DATA, _DATA_VALUE = 1, 1, 2, 1
_META_REGISTER, _META_KEY, _KEY_TRANSPORT = 1, 2, 16
_COMPARE_REGISTER, _COMPARE_OPERATOR, _COMPARE_DATA, _EQUAL = 1, 2, 3, 0
_LOAD_REGISTER, _LOAD_DATA = 1, 2
_TPROXY_FAMILY, _TPROXY_PORT_REGISTER = 1, 3
_REGISTER = 1


def divert_tcp_to(port: int) -> list[Request]:
    """Hand every TCP connection that arrives to the transparent listener on this port.

    In the language of `nft`, the rule is `meta l4proto tcp tproxy to :PORT`. Unlike `redirect`, it rewrites nothing. So
    the listener reads the address and the port that were called with `getsockname`, and no connection takes a place in
    the host's table of tracked connections.
    """
    hook = nested(_CHAIN_HOOK, _number(_HOOK_NUMBER, _BEFORE_ROUTING), _number(_HOOK_PRIORITY, 0))
    chain = text(_CHAIN_TABLE, _TABLE) + text(_CHAIN_NAME, _CHAIN) + text(_CHAIN_TYPE, "filter") + hook
    expressions = nested(
        _RULE_EXPRESSIONS,
        _expression("meta", _number(_META_REGISTER, _REGISTER), _number(_META_KEY, _KEY_TRANSPORT)),
        _expression(
            "cmp",
            _number(_COMPARE_REGISTER, _REGISTER),
            _number(_COMPARE_OPERATOR, _EQUAL),
            _data(_COMPARE_DATA, bytes([socket.IPPROTO_TCP])),
        ),
        _expression("immediate", _number(_LOAD_REGISTER, _REGISTER), _data(_LOAD_DATA, struct.pack(">H", port))),
        _expression("tproxy", _number(_TPROXY_FAMILY, 0), _number(_TPROXY_PORT_REGISTER, _REGISTER)),
    )
    batch = _head(family=0, subsystem=_NFTABLES)
    return [
        Request(_BATCH_BEGIN, batch, flags=0),
        _request(_NEW_TABLE, text(_TABLE_NAME, _TABLE)),
        _request(_NEW_CHAIN, chain),
        _request(_NEW_RULE, text(_RULE_TABLE, _TABLE) + text(_RULE_CHAIN, _CHAIN) + expressions),
        Request(_BATCH_END, batch, flags=0),
    ]


def _request(kind: int, attributes: bytes) -> Request:
    return Request(_NFTABLES << 8 | kind, _head(_IPV4_AND_IPV6) + attributes, ACKNOWLEDGE | CREATE | APPEND)


def _head(family: int, subsystem: int = 0) -> bytes:
    return struct.pack(">BxH", family, subsystem)


def _expression(name: str, *attributes: bytes) -> bytes:
    return nested(_LIST_ELEMENT, text(_EXPRESSION_NAME, name), nested(_EXPRESSION_DATA, *attributes))


def _number(kind: int, value: int) -> bytes:
    return attribute(kind, struct.pack(">I", value))


def _data(kind: int, value: bytes) -> bytes:
    return nested(kind, attribute(_DATA_VALUE, value))
