"""Walking, rewriting and comparing types."""

import numpy as np
import pytest

from pyloader import Dict, Image, List, Optional, SchemaError
from pyloader.schema.layout import lay_out
from pyloader.schema.operations import exact_key, leaves, map_leaves
from pyloader.schema.serialization import from_json
from pyloader.schema.types import as_type

NESTED = as_type({"a": Optional(List((int, str))), "b": Dict(str, Optional(int)), "empty": {}})


def test_leaves_come_with_their_places():
    assert list(leaves(NESTED)) == [(("a", 0, 0), int), (("a", 0, 1), str), (("b", 0), str), (("b", 1), int)]


def test_mapping_leaves_keeps_the_nesting():
    changed = map_leaves(NESTED, lambda place, leaf: as_type(np.int8) if leaf == int and place[0] == "b" else leaf)  # noqa: E721
    assert changed == {"a": Optional(List((int, str))), "b": Dict(str, Optional(np.int8)), "empty": {}}


def test_the_exact_key_minds_what_equality_does_not():
    one, swapped = as_type({"a": int, "b": int}), as_type({"b": int, "a": int})
    assert one == swapped and exact_key(one) != exact_key(swapped)
    assert exact_key(one) == exact_key(as_type({"a": int, "b": int}))
    assert (lay_out(one).keys, lay_out(swapped).keys) == (("a", "b"), ("b", "a"))
    turned = Image().with_upright(True)
    assert turned == Image() and exact_key(turned) != exact_key(Image())


@pytest.mark.parametrize("arguments", [{"size": 5, "mode": None}, {"size": [5, 5]}])
def test_an_image_type_that_the_format_does_not_allow_is_refused(arguments):
    with pytest.raises(SchemaError, match="is not a type"):
        from_json({"type": "image", **arguments})
