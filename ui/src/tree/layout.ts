// Gives each node a column and a row.

import { stratify, tree } from "d3-hierarchy";
import type { TreeNode } from "../types";

export interface Placed {
  node: TreeNode;
  column: number;
  row: number;
  parent?: Placed;
  children: Placed[];
  /** Where its score lies between the lowest and the highest, from 0 to 1. */
  share?: number;
}

export interface Layout {
  /** By column, and in each from the top. */
  all: Placed[];
  byId: Map<string, Placed>;
  columns: number;
  rows: number;
  /** Those with a score, the highest first. */
  ranked: Placed[];
}

export function layOut(nodes: TreeNode[]): Layout {
  const known = new Set(nodes.map(({ id }) => id));
  // The library wants one root.
  const above = { id: "." } as TreeNode;
  const parentOf = (node: TreeNode): string | null =>
    node === above ? null : node.origin && known.has(node.origin) ? node.origin : above.id;
  const root = stratify<TreeNode>().parentId(parentOf)([above, ...nodes]);
  const points = tree<TreeNode>()
    .nodeSize([1, 1])
    .separation((a, b) => (a.parent === b.parent ? 1 : 1.4))(root)
    .descendants()
    .slice(1);

  const top = points.reduce((least, point) => Math.min(least, point.x), Number.POSITIVE_INFINITY);
  const byId = new Map<string, Placed>();
  for (const { data, depth, x } of points) {
    const parent = byId.get(data.origin ?? "");
    const placed = { node: data, column: depth - 1, row: x - top, parent, children: [] };
    parent?.children.push(placed);
    byId.set(data.id, placed);
  }
  const all = [...byId.values()];
  const score = (placed?: Placed): number => placed?.node.score ?? 0;
  const ranked = all.filter(({ node }) => node.score !== null).sort((a, b) => score(b) - score(a));
  const [high, low] = [score(ranked[0]), score(ranked.at(-1))];
  for (const placed of ranked) placed.share = high > low ? (score(placed) - low) / (high - low) : 1;
  const rows = all.reduce((most, { row }) => Math.max(most, row), 0);
  return { all, byId, ranked, rows, columns: all.at(-1)?.column ?? 0 };
}
