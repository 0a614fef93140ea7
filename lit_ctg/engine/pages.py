"""Who uses which page of the key-value cache. Pages form a tree by their tokens, so a prefix is read once."""

from collections import Counter, OrderedDict, defaultdict

from lit_ctg.prefixes import shared_length

PAGE = 32  # tokens
ROOT = -1  # the parent of a text's first page
SPARE = 64  # until there are so many pages, a new one is made rather than an unused one forgotten


class Pages:
    def __init__(self) -> None:
        self.tokens: list[list[int]] = []  # that each page holds
        self.parents: dict[int, int] = {}
        self.children: dict[int, set[int]] = defaultdict(set)
        self.users: Counter[int] = Counter()
        self.unused: OrderedDict[int, None] = OrderedDict()  # longest unused first, and a page before its parent

    def __len__(self) -> int:
        return len(self.tokens)

    def take(self, parent: int) -> int:
        """An empty page, to follow `parent`."""
        if self.unused and (len(self) >= SPARE or not self.tokens[next(iter(self.unused))]):
            page = next(iter(self.unused))
            self.children[self.parents[page]].discard(page)
            self.children.pop(page, None)
            self.tokens[page] = []
        else:
            page = len(self)
            self.tokens.append([])
        self.parents[page] = parent
        self.children[parent].add(page)
        self.hold(page)
        return page

    def hold(self, page: int) -> None:
        self.users[page] += 1
        self.unused.pop(page, None)

    def release(self, pages: list[int]) -> None:
        for page in reversed(pages):
            self.users[page] -= 1
            if not self.users[page]:
                self.unused[page] = None
                self.unused.move_to_end(page, last=bool(self.tokens[page]))

    def match(self, ids: list[int]) -> tuple[list[int], int]:
        """The pages that hold the longest opening of these tokens, and its length. The last page may hold more."""
        pages, length = [ROOT], 0
        while length == PAGE * (len(pages) - 1) and (wanted := ids[length : length + PAGE]):
            alike = (page for page in self.children[pages[-1]] if self.tokens[page][:1] == wanted[:1])
            shared = {page: shared_length(self.tokens[page], wanted) for page in alike}
            if not shared:
                break
            pages.append(max(shared, key=lambda page: (shared[page], len(self.children[page]))))
            length += shared[pages[-1]]
        return pages[1:], length
