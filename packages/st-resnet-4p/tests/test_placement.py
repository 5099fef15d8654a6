import pytest

from st_resnet_4p.config.profile import JOBS
from st_resnet_4p.launcher.placement import Nodes, assign_cores, build_environment, plan_rounds
from tierkit.errors import NotCheckedError
from tierkit.hardware.devices import Device, Tier


def create_tier(count, name="ascend"):
    return Tier(name, tuple(Device(number, "910B2") for number in range(count)))


def test_eight_cards_run_both_jobs_at_once_on_their_own_cards_cores_and_ports():
    ((momentum, thor),) = plan_rounds(JOBS, 4, create_tier(8), range(16))
    assert (momentum.cores, thor.cores[0]) == ([[0, 1], [2, 3], [4, 5], [6, 7]], [8, 9])
    first, second = (
        build_environment(job_placement, "ascend", one_machine=True, user_values={})
        for job_placement in (momentum, thor)
    )
    assert (first["ASCEND_RT_VISIBLE_DEVICES"], second["ASCEND_RT_VISIBLE_DEVICES"]) == ("0,1,2,3", "4,5,6,7")
    assert first["HCCL_IF_BASE_PORT"] != second["HCCL_IF_BASE_PORT"]


@pytest.mark.parametrize("tier", [Tier("cpu"), create_tier(4), create_tier(7)])
def test_with_fewer_the_jobs_take_turns(tier):
    assert [
        [job_placement.job for job_placement in placements] for placements in plan_rounds(JOBS, 4, tier, [0])
    ] == [
        ["momentum"],
        ["thor"],
    ]


def test_too_few_cards_is_not_checked():
    with pytest.raises(NotCheckedError, match="shows 2"):
        plan_rounds(JOBS, 4, create_tier(2), [0])


def test_cards_are_chosen_among_those_that_the_user_left_visible():
    ((_, thor),) = plan_rounds(JOBS, 2, create_tier(4, "gpu"), [0])
    user_values = {"CUDA_VISIBLE_DEVICES": "7, 5,3,1", "MS_WORKER_IP": "127.0.0.2"}
    needed = build_environment(thor, "gpu", one_machine=True, user_values=user_values)
    assert needed["CUDA_VISIBLE_DEVICES"] == "3,1"
    assert "MS_WORKER_IP" not in needed


def test_ranks_get_equal_shares_of_the_cores():
    assert assign_cores([4, 9], 4) == [[4], [9], [4], [9]]
    assert assign_cores(range(7), 3) == [[0, 1], [2, 3], [4, 5]]


def test_a_node_has_its_own_ranks():
    assert Nodes(2, 1, "node0", 9000).get_local_ranks(4) == range(2, 4)
