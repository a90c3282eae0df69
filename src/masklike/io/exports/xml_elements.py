"""Build and serialize XML elements."""

from collections.abc import Iterable
from xml.etree.ElementTree import Element, tostring

XML_DECLARATION = b'<?xml version="1.0" encoding="utf-8"?>\n'


def make_element(tag: str, children: Iterable[Element] = (), /, **attributes: object) -> Element:
    node = Element(tag, {key: str(value) for key, value in attributes.items()})
    node.extend(children)
    return node


def make_fields(**texts: object) -> list[Element]:
    """Return one text element per keyword."""
    nodes = [Element(tag) for tag in texts]
    for node, text in zip(nodes, texts.values(), strict=True):
        node.text = str(text)
    return nodes


def encode_xml(node: Element) -> bytes:
    return f"{tostring(node, encoding='unicode')}\n".encode()
