"""Candidate groupings of a manifest, and the options that declare them."""

import shlex

import pytest

from dsc.api.inputs import list_images
from dsc.datasets.groupings import MAX_COLUMN_COUNT, iter_groupings
from dsc.datasets.manifest import Manifest

GROUP_IDS = [0, 0, 1, 1, 2, 2]
LABELS = list("aaabbb")


def number_names(names):
    return [list(dict.fromkeys(names)).index(name) for name in names]


@pytest.mark.parametrize(
    "template",
    [
        "/data/site{group}/cats/{index}.png",
        "/data/cats/P{group}_{index}.png",
        "/data/cats/{index}_CRC-Prim-HE-0{group}_009.tif_Row_{index}.tif",
        "/data/cats/slide{group}tile{index}.png",
        "/data/cats/a_b_c_d_e_f_g_h_i_{group}_jpg.rf.{index}f3.jpg",
        "s3://bucket/cats/患者{group} ({index}).png",
    ],
)
def test_group_in_path_is_found_and_its_option_reproduces_it(template):
    paths = [template.format(group=group, index=index) for index, group in enumerate(GROUP_IDS)]
    groupings = iter_groupings(Manifest.from_labels(paths, LABELS))
    grouping = next(item for item in groupings if number_names(item.names) == GROUP_IDS)
    flag, expression = shlex.split(grouping.option)
    manifest = list_images(paths, LABELS, group=expression)
    assert flag == "--group" and manifest.group_option == grouping.option
    assert [record.group for record in manifest.records] == grouping.names


def test_columns_need_repeated_ids_and_are_ordered_by_distinct_count():
    columns = {
        "site": list("xxxyyy"),
        "is_blurred": ["True", "False"] * 3,
        "image_id": list("123456"),
        "camera": ["same"] * 6,
        "lesion id": list(map(str, GROUP_IDS)),
    }
    manifest = Manifest.from_labels([None] * 6, LABELS, columns=columns)
    options = [grouping.option for grouping in iter_groupings(manifest)]
    assert options == ["--group-column 'lesion id'", "--group-column site"]
    columns |= {f"extra{index}": columns["site"] for index in range(20)}
    assert len(list(iter_groupings(manifest))) == MAX_COLUMN_COUNT


@pytest.mark.parametrize("options", [{"group": "none"}, {"groups": GROUP_IDS}])
def test_declared_groups_and_none_disable_the_search(options):
    paths = [f"/data/{group}_{index}.png" for index, group in enumerate(GROUP_IDS)]
    assert list(iter_groupings(list_images(paths, LABELS)))
    assert not list(iter_groupings(list_images(paths, LABELS, **options)))
