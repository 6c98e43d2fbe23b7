// Where each node of the fleet picture goes. Nothing here touches the document.

/** Up to this many nodes, each cell has room for its name. */
const MAX_NAMED = 240;
const NAMED = { cellWidth: 132, rowHeight: 32 };
const COMPACT = { cellWidth: 20, rowHeight: 20 };
const LABEL_WIDTH = 150;
const LABEL_HEIGHT = 24;
/** In a narrower picture a group's label goes above its cells, not beside them. */
const MIN_WIDTH_FOR_SIDE_LABELS = 640;
const GROUP_GAP = 10;

/**
 * @typedef {object} Row
 * @property {number} top
 * @property {number} start The index of its first node.
 * @property {number} end The index after its last node.
 * @property {{ name: string, size: number } | undefined} group The group that begins with this row.
 */
/** @typedef {ReturnType<typeof layOut>} Layout */

/** @param {Api.ListedNode[]} nodes Sorted by group. @param {number} width */
export function layOut(nodes, width) {
  const isNamed = nodes.length <= MAX_NAMED;
  const size = isNamed ? NAMED : COMPACT;
  const indent = width >= MIN_WIDTH_FOR_SIDE_LABELS ? LABEL_WIDTH : 0;
  const columns = Math.max(1, Math.floor((width - indent) / size.cellWidth));
  const cellWidth = isNamed ? Math.floor((width - indent) / columns) : size.cellWidth;
  /** @type {Row[]} */
  const rows = [];
  let top = 0;
  let first = 0;
  while (first < nodes.length) {
    const name = nodes[first]?.Group ?? "";
    let last = first;
    while (nodes[last]?.Group === name) last += 1;
    if (first > 0) top += GROUP_GAP;
    if (indent === 0) top += LABEL_HEIGHT;
    for (let start = first; start < last; start += columns) {
      const group = start === first ? { name, size: last - first } : undefined;
      rows.push({ top, start, end: Math.min(last, start + columns), group });
      top += size.rowHeight;
    }
    first = last;
  }
  return { nodes, rows, height: top, indent, isNamed, cellWidth, rowHeight: size.rowHeight };
}

const ROWS_PER_PAGE = 10;

/** The node to which a key moves, if it is such a key. @param {Layout} layout @param {number} from @param {string} key */
export function afterKey({ rows, nodes }, from, key) {
  const last = nodes.length - 1;
  const at = rows.findIndex((row) => from < row.end);
  const column = from - (rows[at]?.start ?? 0);
  const down = (/** @type {number} */ steps) => {
    const row = rows[Math.min(rows.length - 1, Math.max(0, at + steps))];
    return row && Math.min(row.end - 1, row.start + column);
  };
  switch (key) {
    case "ArrowLeft": return Math.max(0, from - 1);
    case "ArrowRight": return Math.min(last, from + 1);
    case "ArrowUp": return down(-1);
    case "ArrowDown": return down(1);
    case "PageUp": return down(-ROWS_PER_PAGE);
    case "PageDown": return down(ROWS_PER_PAGE);
    case "Home": return 0;
    case "End": return last;
    default: return undefined;
  }
}
