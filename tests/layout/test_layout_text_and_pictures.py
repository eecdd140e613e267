from xml.etree import ElementTree

import pytest

import tilemma as tm

SVG = "{http://www.w3.org/2000/svg}"


def cells(picture):
    """Each cell's (y, x), text and colour, in reading order."""
    parts = list(ElementTree.fromstring(picture).find(f".//{SVG}g"))
    return sorted(
        ((int(part.get("y")), int(part.get("x"))), int(parts[i + 1].text), part.get("fill"))
        for i, part in enumerate(parts)
        if part.tag == f"{SVG}rect"
    )


def test_text_at_the_limits_and_in_the_cpp_spelling():
    deep = "(" * 16 + "2" + ")" * 16
    assert tm.size(tm.parse_layout(f"{deep}:{deep}")) == 2
    assert tm.size(tm.parse_layout(f"{2**63 - 1}:1".ljust(4096))) == 2**63 - 1
    assert tm.parse_layout("(_4,_2):(_1,_-4)") == tm.make_layout((4, 2), (1, -4))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "an integer or"),
        ("(4,8)", "':' and a stride"),
        ("(4 8):(1,4)", "'8' at character 4"),
        ("(4,8):(1,4", "has the end"),
        ("4:1:2", "needs the end"),
        ("4:1.5", "needs the end"),
        ("(4,8):1", "does not match"),
        ("-4:1", "negative"),
        ("(" * 17, "16 levels"),
        ("4:1".ljust(4097), "4096"),
        (f"{2**63}:0", "magnitude"),
        (f"({2**32},{2**32}):(0,0)", "too large"),
        (f"3:{2**62}", "too large"),
    ],
    ids=lambda text: text[:20],
)
def test_bad_text_is_refused(text, words):
    with pytest.raises(ValueError, match=words):
        tm.parse_layout(text)


@pytest.mark.parametrize("function", [tm.parse_layout, tm.print_layout])
def test_other_types_are_refused(function):
    with pytest.raises(TypeError, match="got tuple"):
        function((4, 8))


def test_the_text_grid_rules_off_nested_modes(capsys):
    tm.print_layout(tm.parse_layout("(2,(2,2)):(2,(1,-10))"))
    assert capsys.readouterr().out.splitlines() == [
        "(2,(2,2)):(2,(1,-10))",
        "      0   1     2   3",
        "  +---------+--------",
        "0 |   0   1 | -10  -9",
        "1 |   2   3 |  -8  -7",
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("3:2", [0, 2, 4]),
        ("(2,3):(1,2)", [0, 2, 4, 1, 3, 5]),
        ("(2,2,2):(0,1,10)", [0, 1, 10, 11, 0, 1, 10, 11]),
        ("():()", [0]),
        (f"(0,{2**60}):(1,1)", []),
    ],
)
def test_pictures_hold_each_offset_in_its_place_with_its_own_colour(text, expected):
    layout = tm.parse_layout(text)
    drawn = cells(layout.to_svg())
    assert [value for _, value, _ in drawn] == expected
    assert len({cell[1:] for cell in drawn}) == len({colour for *_, colour in drawn}) == len(set(expected))
    assert cells(layout._repr_html_()) == drawn


def test_a_huge_layout_is_refused_but_a_notebook_shows_its_corner():
    layout = tm.make_layout((2, 10**12), (1, 2))
    with pytest.raises(ValueError, match="at most 65536"):
        layout.to_svg()
    assert "the first 2 x 64 of" in layout._repr_html_()
    assert len(cells(layout._repr_html_())) == 128
