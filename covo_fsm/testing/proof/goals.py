"""What a search looks for. A goal follows the moves with one number, until that is `MET`."""

from covo_fsm.rules import Rule
from covo_fsm.testing.goals import Target
from covo_fsm.testing.proof.world import Move, Place

MET = -1


class Breach:
    """That a property is broken. Its number is the property's own counter."""

    def __init__(self, rule: Rule) -> None:
        self._rule = rule
        self._subjects = {each.name for each in rule.tools}
        self._remembered = {each.name for each in rule.remembered}
        self._limit = rule.limit if rule.kind in ("never", "at_most") else 1

    def __str__(self) -> str:
        return self._rule.name

    def at_start(self, place: Place) -> int:
        return int(self._rule.kind == "only")

    def minds(self, move: Move) -> bool:
        if move.ends_run:
            return self._rule.kind == "always"
        name = move.starts or move.ends
        return name in self._subjects or name in self._remembered

    def after(self, count: int, move: Move) -> int:
        kind = self._rule.kind
        if move.ends_run:
            return MET if count and move.ends_run == "answer" else 0
        is_excused = kind == "always" or (move.approved and self._rule.otherwise == "ask")
        if move.starts in self._subjects and count >= self._limit and not is_excused:
            return MET
        if move.starts in self._remembered and kind != "only":
            count = min(count + 1, self._limit)
        clearing = {"only": self._remembered, "always": self._subjects}.get(kind, ())
        return 0 if move.ends in clearing and move.ending == "returned" else count


class Reach:
    """That a stage is entered, or a tool starts."""

    def __init__(self, target: Target) -> None:
        self._target = target

    def __str__(self) -> str:
        return str(self._target)

    def at_start(self, place: Place) -> int:
        return MET if self._target == ("stage", place.stage) else 0

    def minds(self, move: Move) -> bool:
        return self._target in (("stage", move.dest.stage), ("tool", move.starts))

    def after(self, count: int, move: Move) -> int:
        return MET
