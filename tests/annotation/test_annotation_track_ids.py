from masklike.annotation.track_ids import assign_track_ids
from masklike.storage.entry import EncodedInstance


def make_instance(x, track_id=None, class_name="cell"):
    return EncodedInstance(class_name, 1, (x, 0, x + 10, 10), 100, "", 0, track_id)


def get_ids(keyframes):
    return {
        index: [x.track_id for x in instances] for index, instances in assign_track_ids(keyframes).items()
    }


def test_instances_continue_the_nearest_free_track_of_their_class():
    first = [make_instance(0), make_instance(20), make_instance(500, class_name="dog")]
    second = [make_instance(22), make_instance(3), make_instance(300), make_instance(0, class_name="dog")]
    assert get_ids({9: second, 0: first}) == {0: [1, 2, 3], 9: [2, 1, 4, 3]}


def test_existing_ids_stay_and_duplicates_are_replaced():
    keyframes = {
        0: [make_instance(0), make_instance(100, 7), make_instance(200, 7)],
        5: [make_instance(2, 4)],
    }
    assert get_ids(keyframes) == {0: [4, 7, 8], 5: [4]}
