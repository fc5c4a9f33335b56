"""How `watch` uses time and resolution. A detector of red patches on drawn scenes proves the plumbing, not accuracy."""

import cv2
import numpy as np
import pytest
from cameras import REDNESS, RedSpots, view

import firenb
from firenb.infer.alarms import Rules
from firenb.infer.cameras import Camera
from firenb.infer.monitor import Monitor

RNG = np.random.default_rng(0)
WALL = np.dstack([cv2.resize(RNG.integers(20, 120, (18, 60), np.uint8), (900, 270), interpolation=cv2.INTER_CUBIC)] * 3)


def scene(*things, pan=0):
    """Each thing is x, y, its side, its redness, and whether it flickers."""
    pixels = WALL.copy()
    for x, y, side, redness, flickers in things:
        shade = RNG.integers(0, 120, (side, side, 1)) if flickers else 60
        pixels[y : y + side, x : x + side] = np.array([redness, 0, 0]) + shade * np.array([0, 2, 0])
    return pixels[:, pan : pan + 480] + RNG.integers(0, 2, (270, 480, 1), np.uint8) * np.uint8([0, 1, 0])


def alarms(frame_at, frames=20, step=0.2, model=None, **settings):
    monitor = Monitor(Camera("yard", "yard.mp4", **settings), model or RedSpots())
    events = [event for number in range(frames) for event in monitor.see(number * step, frame_at(number))]
    return [event for event in events if event.event in ("alarm", "clear")]


SPARK, LAMP = (300, 150, 10, 230, True), (100, 60, 40, 170, False)


@pytest.mark.parametrize("step", [0.2, 60])
def test_a_second_look_finds_a_small_flame_and_keeps_its_alarm(step):
    (alarm,) = alarms(lambda _: scene(SPARK), 30, step, rules=Rules(clear_after=2))
    np.testing.assert_allclose([alarm.xyxy, alarm.result.boxes[0]], [[300, 150, 310, 160]] * 2, atol=2.5)
    assert not alarms(lambda _: scene(SPARK), step=step, second_look=False)


def test_a_close_up_needs_a_higher_score():
    dull = (300, 150, 10, 170, True)
    assert not alarms(lambda _: scene(dull)) and alarms(lambda _: scene(dull), rules=Rules(close_up=0.5))


def test_busy_places_and_a_zone_do_not_keep_the_search_from_a_small_flame():
    busy = [(20, 20, 50, 0, True), (200, 10, 50, 0, True), (400, 200, 50, 0, True), (30, 190, 40, 250, True)]
    model, rules = RedSpots(), Rules(ignore={"fire": [[0, 0.6, 0.2, 1]]})
    (alarm,) = alarms(lambda _: scene(SPARK, *busy), 30, model=model, rules=rules)
    assert alarm.xyxy[0] == pytest.approx(300, abs=2) and model.calls <= 3 * 30


def test_a_still_view_costs_one_look_a_frame_and_its_lamp_is_no_alarm():
    assert not alarms(lambda _: scene(LAMP), 20, 2, model=(model := RedSpots())) and model.calls == 20
    assert alarms(lambda _: scene(LAMP), must_change=False)


@pytest.mark.parametrize("side", [40, 10])
def test_a_new_glow_that_does_not_flicker_alarms_later(side):
    (alarm,) = alarms(lambda number: scene(*[(100, 60, side, 230, False)] * (number >= 2)), 30, 0.5)
    assert 1 + Rules().new_after <= alarm.time < 10


def test_a_faint_flame_counts_if_it_is_new():
    def faint(number):
        return scene(*[(100, 60, 40, 115, True)] * (number >= 0))

    (alarm,) = alarms(lambda number: faint(number - 2))
    assert alarm.score < 0.5 and alarm.result.has_fire and len(alarm.result.boxes) == 1
    assert not alarms(lambda number: faint(number - 2), rules=Rules(faint=1))


def test_a_panning_camera_keeps_its_flame_and_passes_over_its_lamp():
    def panning(number):
        return scene((400, 150, 30, 230, True), (330, 40, 40, 170, False), pan=8 * number)

    (alarm,) = alarms(panning)
    assert alarm.xyxy[1] == pytest.approx(150, abs=5) and not alarms(panning, stabilise=False)


def test_a_flame_in_a_zone_does_not_weaken_one_outside_it():
    class AgainstTheBest(RedSpots):
        def outputs(self, boxes, scores):
            return {"boxes": boxes, "scores": scores**4, "verdict": scores.max(0)}

    rules, flames = Rules(ignore={"fire": [[0, 0, 0.4, 0.5]]}), [(50, 50, 40, 250, True), (300, 150, 40, 160, True)]
    (alarm,) = alarms(lambda _: scene(*flames), model=AgainstTheBest(), rules=rules, second_look=False)
    assert alarm.xyxy[0] == pytest.approx(300, abs=8)


def test_a_latched_alarm_hides_no_second_fire():
    first, second = alarms(lambda number: scene((100, 60, 40, 200, True), *[SPARK] * (number > 15)), 35)
    assert [each["id"] for each in second.alarms] == [first.id, second.id] == [1, 2]
    assert (second.width, second.height) == (480, 270) and second.xyxy[0] == pytest.approx(300, abs=2)


def test_a_classifier_is_blind_in_its_zones_alone():
    model = firenb.load(REDNESS)
    assert alarms(lambda _: view(True), model=model, rules=Rules(ignore={"fire": [[0, 0, 0.1, 0.1]]}))
    assert not alarms(lambda _: view(True), model=model, rules=Rules(ignore={"fire": [[0, 0, 1, 1]]}))
