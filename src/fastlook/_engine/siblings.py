"""Several answers to one prompt."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fastlook._prompt.prompt import Prompt
    from fastlook._runtime.sequence import Sequence


@dataclass
class Siblings:
    """Begun in turn. The first builds the prompt, and the others find its prefill in the prefix cache."""

    prompt: "Prompt | None" = None
    last: "Sequence | None" = None

    @property
    def held_bytes(self) -> int:
        return sum(item.data.nbytes for item in self.prompt.media) if self.prompt else 0
