"""Data association: gating, linear assignment (Hungarian method), and merging duplicate boxes.

The cost of a track with a detection approximates its negative log-likelihood, from position, size,
class and score. Only neighbors are compared, so the time is linear in the number of objects.

A detector may give one road user several boxes: a second class for the same vehicle, a rider above
a cycle, the fragments on both sides of a pole, and a part such as a cab or a driver. Overlap alone
proves none of them, since two cars abreast overlap too.
"""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Sequence
from math import dist, hypot, inf, log, log1p, sqrt

from scratchnet.tracking.kalman import SIZE_TOLERANCE
from scratchnet.tracking.track import (
    MIN_SPEED,
    Box,
    Detection,
    Kind,
    Track,
    compute_intersection,
    compute_iou,
    compute_overlap,
    enclose_boxes,
    find_intersecting_pairs,
    get_area,
    get_center,
    get_size,
    make_box,
)

GATE = 3.5  # standard deviations
MAX_COST = 9.0  # a costlier pair is less likely than a missed box and a new object
MAX_REJOIN_COST = 4.0  # the same, for a lost track and a new one
MAX_SIZE_CHANGE = log(2)  # by which a box may differ from its track's in both width and height
SIZE_WEIGHT = 4.0  # of the log ratio of the side that changed less
DUPLICATE_COST = 12.0  # for a box that may duplicate a better one, unless its track is steady
STEADY_SCORE_RATIO = 0.9
TENTATIVE_COST = 1.0  # so that a confirmed track takes precedence
MISSED_COST = 1.0  # for a track that had no box in the previous frame
CLASS_COST = 1.0  # for another class, and again for another kind of road user
STILL_IOU = 1 / 3  # with its previous box, of an object that moved half its size in any direction
MAX_HEADING_CHANGE = 0.2  # as a tangent
MAX_REVERSAL = 0.1  # sizes: a smaller step backward is noise
MAX_JUMP_SECONDS = 2.5  # of travel, that a camera may drop with no trace in the timestamps

DUPLICATE_IOU = 0.7
RELABELED_IOU = 0.5  # for two classes of vehicle, between which per-class NMS does nothing
INSIDE_FRACTION = 0.8  # of a box's area: with this much in another box, it is inside that one
PART_OVERLAP = 0.5  # the intersection over the smaller area, above which a box may be a part
PART_SCORE_RATIO = 0.8  # a part of an object scores less than this fraction of the whole
FRAGMENT_MARGIN = 0.15  # of an object's size: how far a fragment may reach beyond its outline
MAX_RIDER_OFFSET = 0.35  # of the wider box, between the centers of a rider and a cycle
MAX_RIDER_SPEED = 0.5  # sizes a second, relative to the cycle


def match_detections(
    tracks: Sequence[Track], detections: Sequence[Detection], kinds: Sequence[Kind]
) -> dict[int, int]:
    """Return the index of each matched track, with that of its detection."""
    pairs = find_intersecting_pairs([*map(_compute_gate, tracks)], [d.box for d in detections])
    return solve_assignment(
        (row, column, _compute_match_cost(tracks[row], detections[column], kinds) - MAX_COST)
        for row, column in pairs
    )


def match_lost_tracks(
    lost: Sequence[Track], new: Sequence[Track], kinds: Sequence[Kind], dt: float
) -> dict[int, int]:
    """Return the index of each `lost` track that has reappeared, with that of its `new` track.

    `dt` is the time between frames, in seconds.
    """
    gates = [enclose_boxes(_compute_gate(track), _extrapolate_box(track)) for track in lost]
    pairs = find_intersecting_pairs(gates, [track.box for track in new])
    return solve_assignment(
        (row, column, _compute_rejoin_cost(lost[row], new[column], kinds, dt) - MAX_REJOIN_COST)
        for row, column in pairs
    )


def _compute_gate(track: Track) -> Box:
    """Return a region that any box which could match `track` must touch."""
    x, y = track.x, track.y
    half_width = GATE * sqrt(x.position_variance) + x.size / 2
    half_height = GATE * sqrt(y.position_variance) + y.size / 2
    return enclose_boxes(make_box(x.position, y.position, half_width, half_height), track.box)


def _extrapolate_box(track: Track) -> Box:
    """Return the track's last box after `MAX_JUMP_SECONDS` at its velocity."""
    dx, dy = MAX_JUMP_SECONDS * track.x.velocity, MAX_JUMP_SECONDS * track.y.velocity
    return track.box[0] + dx, track.box[1] + dy, track.box[2] + dx, track.box[3] + dy


def _compute_match_cost(track: Track, detection: Detection, kinds: Sequence[Kind]) -> float:
    """Return the cost of continuing `track` with `detection`, or infinity outside its gate."""
    left, top, right, bottom = box = detection.box
    dx, x_variance = track.x.compute_innovation(left, right)
    dy, y_variance = track.y.compute_innovation(top, bottom)
    distance = dx * dx / x_variance + dy * dy / y_variance  # Mahalanobis, squared
    if distance > GATE * GATE and not (track.is_visible and _is_speed_change(track, box)):
        return inf
    if not track.is_visible and _is_behind(track, box):
        return inf
    # Student's t with 4 degrees of freedom, since real objects swerve and real boxes jump.
    cost = log(sqrt(x_variance * y_variance) / track.scale**2) + 3 * log1p(distance / 4)
    cost += _compute_appearance_cost(track, box, detection.label, kinds) - log(detection.score)
    if detection.is_duplicate and (
        not track.is_visible or detection.score < STEADY_SCORE_RATIO * track.score
    ):
        cost += DUPLICATE_COST
    return cost + TENTATIVE_COST * (not track.is_confirmed) + MISSED_COST * (not track.is_visible)


def _is_speed_change(track: Track, box: Box) -> bool:
    """Return whether `box` overlaps the track's last box, or lies ahead along its heading.

    A sudden stop causes the first, and a few dropped frames the second.
    """
    return compute_iou(track.box, box) > STILL_IOU or _is_along_heading(track, track.box, box)


def _is_along_heading(track: Track, old_box: Box, box: Box) -> bool:
    """Return whether `track` is moving in the direction from `old_box` to `box`."""
    (old_x, old_y), (x, y) = get_center(old_box), get_center(box)
    dx, dy, vx, vy = x - old_x, y - old_y, track.x.velocity, track.y.velocity
    is_aligned = abs(dx * vy - dy * vx) < MAX_HEADING_CHANGE * (dx * vx + dy * vy)
    return is_aligned and track.speed > MIN_SPEED


def _is_behind(track: Track, box: Box) -> bool:
    """Return whether `box` is behind a moving track: where one vanishes, another may emerge."""
    (old_x, old_y), (x, y) = get_center(track.box), get_center(box)
    vx, vy = track.x.velocity, track.y.velocity
    speed, progress = hypot(vx, vy), (x - old_x) * vx + (y - old_y) * vy
    return speed > 2 * MIN_SPEED * track.scale and progress < -MAX_REVERSAL * track.scale * speed


def _compute_rejoin_cost(lost: Track, new: Track, kinds: Sequence[Kind], dt: float) -> float:
    """Return the cost of identifying `new` with `lost`, or infinity if they can't be one object.

    `new` has a velocity by now, so it isn't mistaken for a track that left the other way.
    """
    alignment = lost.x.velocity * new.x.velocity + lost.y.velocity * new.y.velocity
    if lost.last_seen >= new.start_time or alignment < -((MIN_SPEED * lost.scale) ** 2):
        return inf
    distance = log_determinant = 0.0
    for axis, (old_filter, new_filter) in enumerate([(lost.x, new.x), (lost.y, new.y)]):
        dp, pp = old_filter.compute_innovation(new.box[axis], new.box[axis + 2])
        dv, pv = new_filter.velocity - old_filter.velocity, old_filter.covariance
        vv = old_filter.velocity_variance + new_filter.velocity_variance
        determinant = pp * vv - pv * pv
        distance += (dp * dp * vv - 2 * dp * dv * pv + dv * dv * pp) / determinant
        log_determinant += log(determinant / lost.scale**4)
    appearance_cost = _compute_appearance_cost(lost, new.box, new.label, kinds)
    if distance <= GATE * GATE:
        return (log_determinant + distance) / 2 + appearance_cost
    # Dropped frames make an object vanish and, in the very next frame, appear further on its way.
    is_jump = new.start_time - lost.last_seen < 1.5 * dt and all(
        _is_along_heading(track, lost.box, new.box) for track in (lost, new)
    )
    return MAX_REJOIN_COST / 2 + appearance_cost if is_jump else inf


def _compute_appearance_cost(track: Track, box: Box, label: int, kinds: Sequence[Kind]) -> float:
    """Return the cost of a box's size and class. Occlusion mostly shortens only one side."""
    width, height, (left, top, right, bottom) = box[2] - box[0], box[3] - box[1], track.box
    width_change = min(abs(log(width / track.x.size)), abs(log(width / (right - left))))
    height_change = min(abs(log(height / track.y.size)), abs(log(height / (bottom - top))))
    if (smaller_change := min(width_change, height_change)) > MAX_SIZE_CHANGE:
        return inf
    cost = SIZE_WEIGHT * smaller_change + width_change + height_change
    if label != track.label:
        cost += CLASS_COST * (1 + (kinds[label] is not kinds[track.label]))
    return cost


def solve_assignment(edges: Iterable[tuple[int, int, float]]) -> dict[int, int]:
    """Return the matching of least total cost, as row -> column, by shortest augmenting paths.

    An edge is (row, column, cost), with indices from 0. An unmatched row or column costs 0, so
    only edges of negative cost are chosen. Each search stays among the edges that compete with
    its row, so the time is linear in the number of edges when conflicts are local. The result is
    sorted by row.
    """
    row_edges: defaultdict[int, list[tuple[float, int]]] = defaultdict(list)
    for row, column, cost in edges:
        if cost < 0:
            row_edges[row].append((cost, column))
    columns: dict[int, int] = {}  # by row. Column ~row stands for leaving `row` unmatched
    assigned_rows: dict[int, tuple[int, float]] = {}  # by column: its row, and that edge's cost
    prices: defaultdict[int, float] = defaultdict(float)  # the columns' dual variables, negated

    for start_row, candidates in row_edges.items():
        cost, column = min(candidates)
        if column not in assigned_rows:  # its price is 0, so the shortest path is this one edge
            columns[start_row], assigned_rows[column] = column, (start_row, cost)
            continue
        # Dijkstra's search over the reduced costs, as far as the nearest free column.
        heap: list[tuple[float, int, int, float]] = []
        visited: dict[int, tuple[float, int, float]] = {}  # by column: distance, row, cost
        row, offset = start_row, 0.0
        while True:
            for cost, column in *row_edges[row], (0.0, ~row):
                if column not in visited:
                    heapq.heappush(heap, (offset + cost + prices[column], column, row, cost))
            while heap[0][1] in visited:
                heapq.heappop(heap)
            distance, column, row, cost = heapq.heappop(heap)
            visited[column] = distance, row, cost
            if column not in assigned_rows:
                break
            row, cost = assigned_rows[column]
            offset = distance - cost - prices[column]
        for visited_column, (visited_distance, _, _) in visited.items():
            prices[visited_column] += distance - visited_distance
        while start_row not in columns:
            _, row, cost = visited[column]
            assigned_rows[column] = row, cost
            columns[row], column = column, columns.get(row, column)
    return {row: column for row, column in sorted(columns.items()) if column >= 0}


def merge_detections(
    detections: list[Detection], tracks: Sequence[Track], kinds: Sequence[Kind]
) -> list[Detection]:
    """Join riders to their cycles, and drop a box that repeats a better one under another class.

    `detections` are sorted by descending score. They are modified, and their `is_duplicate` is set.
    `tracks` are predicted.
    """
    boxes = [detection.box for detection in detections]
    dropped: set[int] = set()
    rider_pairs = []
    for row, column in find_intersecting_pairs(boxes, boxes):
        if row == column or column in dropped:
            continue
        detection, other = detections[row], detections[column]
        pair_kinds = kinds[detection.label], kinds[other.label]
        if pair_kinds == (Kind.PERSON, Kind.CYCLE) and _is_astride(detection.box, other.box):
            rider_pairs.append((_compute_rider_offset(detection.box, other.box), row, column))
        elif column > row or pair_kinds == (Kind.CYCLE, Kind.PERSON):
            continue
        elif detection.label != other.label and compute_iou(boxes[row], other.box) > DUPLICATE_IOU:
            dropped.add(row)
        elif detection.score < PART_SCORE_RATIO * other.score and detection.label == other.label:
            detection.is_duplicate |= compute_overlap(detection.box, other.box) > PART_OVERLAP
    if rider_pairs:
        velocities = _find_velocities(detections, tracks)
        for _, row, column in sorted(rider_pairs):
            if row in dropped or column in dropped:
                continue
            # A pedestrian who passes a parked cycle has a track, with another velocity.
            if row in velocities and column in velocities:
                speed = dist(velocities[row], velocities[column])
                if speed > MAX_RIDER_SPEED * sum(get_size(boxes[column])) / 2:
                    continue
            rider, cycle = detections[row], detections[column]
            cycle.box = enclose_boxes(cycle.box, rider.box)
            cycle.score = max(cycle.score, rider.score)
            dropped.add(row)
    return [detection for index, detection in enumerate(detections) if index not in dropped]


def _compute_rider_offset(person: Box, cycle: Box) -> float:
    """Return the horizontal distance between the centers, as a fraction of the wider box."""
    width = max(get_size(person)[0], get_size(cycle)[0])
    return abs(get_center(person)[0] - get_center(cycle)[0]) / width


def _is_astride(person: Box, cycle: Box) -> bool:
    """Return whether `person` is positioned and sized like the rider of `cycle`.

    A rider's feet are within the cycle's height; those of a nearer pedestrian are below it.
    """
    cycle_height = get_size(cycle)[1]
    return (
        _compute_rider_offset(person, cycle) < MAX_RIDER_OFFSET
        and 0.2 < (person[3] - cycle[1]) / cycle_height < 1 + SIZE_TOLERANCE
        and 1 / 3 < get_size(person)[1] / cycle_height < 3
    )


def _find_velocities(
    detections: Sequence[Detection], tracks: Sequence[Track]
) -> dict[int, tuple[float, float]]:
    """Return the velocity, by index, of each detection that a confirmed track accounts for."""
    boxes = [detection.box for detection in detections]
    estimated_boxes = [track.get_estimated_box() for track in tracks]
    return {
        row: (track.x.velocity, track.y.velocity)
        for row, column in find_intersecting_pairs(boxes, estimated_boxes)
        if (track := tracks[column]).is_confirmed
        and track.label == detections[row].label
        and compute_iou(boxes[row], estimated_boxes[column]) > 0.5
    }


def merge_fragments(
    matches: Sequence[tuple[Track, Detection]], unmatched: Sequence[Detection]
) -> set[int]:
    """Extend each matched detection by the `unmatched` ones that complete it; return their indices.

    A fragment lies where a track expects a part of its object that the matched box lacks.
    """
    regions = [track.get_estimated_box(FRAGMENT_MARGIN) for track, _ in matches]
    fragments: set[int] = set()
    for row, column in find_intersecting_pairs(regions, [detection.box for detection in unmatched]):
        (track, detection), fragment = matches[row], unmatched[column].box
        area, box = get_area(fragment), detection.box
        if compute_intersection(fragment, regions[row]) < 2 / 3 * area:
            continue
        outline = track.get_estimated_box()
        clipped = *map(max, fragment[:2], outline), *map(min, fragment[2:], outline[2:])
        merged = enclose_boxes(box, clipped)
        (width, height), (merged_width, merged_height) = get_size(box), get_size(merged)
        growth = max((merged_width - width) / track.x.size, (merged_height - height) / track.y.size)
        if growth > SIZE_TOLERANCE and compute_intersection(fragment, box) < INSIDE_FRACTION * area:
            detection.box = merged
            fragments.add(column)
    return fragments


def find_parts(
    candidates: Sequence[Track], hosts: Sequence[Track], kinds: Sequence[Kind]
) -> set[int]:
    """Return the indices of the `candidates` that look like a part of one of `hosts`."""
    host_boxes = [host.box if host.is_visible else host.get_estimated_box() for host in hosts]
    return {
        row
        for row, column in find_intersecting_pairs([t.box for t in candidates], host_boxes)
        if _is_part(candidates[row], hosts[column], host_boxes[column], kinds)
    }


def _is_part(track: Track, host: Track, host_box: Box, kinds: Sequence[Kind]) -> bool:
    """Return whether `track` looks like a duplicate, a part or an occupant of `host`."""
    kind, host_kind, box = kinds[track.label], kinds[host.label], track.box
    if kind is Kind.PERSON and host_kind is Kind.VEHICLE:
        # A driver or a passenger is inside the vehicle, and well above its wheels.
        is_inside = compute_intersection(box, host_box) > 0.95 * get_area(box)
        return is_inside and box[3] < host_box[3] - host.y.size / 3
    if not host.is_confirmed and (host.score, track.track_id) <= (track.score, host.track_id):
        return False
    is_relabeled = track.label != host.label and kind is host_kind is not Kind.PERSON
    if compute_iou(box, host_box) > (RELABELED_IOU if is_relabeled else DUPLICATE_IOU):
        return True
    if kind is not host_kind or (is_relabeled and kind is Kind.OTHER):
        return False
    if track.score >= PART_SCORE_RATIO * host.score:
        return False
    # The front and the back of a long vehicle are in line with its velocity; two abreast are not.
    dx, dy = track.x.position - host.x.position, track.y.position - host.y.position
    vx, vy = host.x.velocity, host.y.velocity
    is_in_line = abs(dx * vy - dy * vx) <= FRAGMENT_MARGIN * host.scale * hypot(vx, vy)
    return compute_overlap(box, host_box) > (PART_OVERLAP if is_in_line else INSIDE_FRACTION)
