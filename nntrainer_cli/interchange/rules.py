"""A table from an operator or a kernel to the function that converts it."""

from collections.abc import Callable


class RuleTable[Key, Rule](dict[Key, Rule]):
    def register(self, *keys: Key) -> Callable[[Rule], Rule]:
        def add(rule: Rule) -> Rule:
            self.update(dict.fromkeys(keys, rule))
            return rule

        return add
