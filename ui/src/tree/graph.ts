// Draws a layout on a canvas, and pans and zooms it. A frame's cost is bounded by its pixels, not by the nodes.

import { interpolateViridis } from "d3-scale-chromatic";
import { select } from "d3-selection";
import { type D3ZoomEvent, zoom, zoomIdentity } from "d3-zoom";
import { number, titleOf } from "../format";
import { colour } from "../theme";
import { type Layout, layOut, type Placed } from "./layout";

/** The scale's darkest end would be lost on a dark page. */
export const scoreColour = (share: number): string => interpolateViridis(0.12 + 0.85 * share);
const PALETTE = Array.from({ length: 64 }, (_, step) => scoreColour(step / 63));

/** Each axis has its own scale, since a search may be far wider than it is deep, or the reverse. */
class Axis {
  scale = 1;
  offset = 0;
  private least = 1;

  constructor(
    private most: number,
    private margins: [number, number],
  ) {}

  at(place: number): number {
    return this.offset + place * this.scale;
  }

  measure(extent: number, pixels: number, fits: boolean): void {
    const room = Math.max(40, pixels - this.margins[0] - this.margins[1]);
    this.least = Math.min(this.most, room / Math.max(extent, 1));
    if (fits) [this.scale, this.offset] = [this.least, this.margins[0] + (room - extent * this.least) / 2];
  }

  zoom(factor: number, anchor: number): void {
    const scale = Math.min(this.most, Math.max(Math.min(this.least, this.scale), this.scale * factor));
    this.offset = anchor - ((anchor - this.offset) * scale) / this.scale;
    this.scale = scale;
  }

  /** Returns whether it had to move. */
  reveal(place: number, pixels: number): boolean {
    const isHidden = this.at(place) < 0 || this.at(place) > pixels;
    if (isHidden) this.offset = pixels / 2 - place * this.scale;
    return isHidden;
  }
}

export class Graph {
  private layout: Layout = layOut([]);
  private picked: (string | undefined)[] = [];
  private x = new Axis(230, [24, 130]);
  private y = new Axis(34, [28, 28]);
  /** Until the user moves it, the view follows the tree as it grows. */
  private fits = true;
  private frame = 0;
  private sizes = new ResizeObserver(() => this.draw());

  constructor(private canvas: HTMLCanvasElement) {
    let last = zoomIdentity;
    const move = ({ transform }: D3ZoomEvent<HTMLCanvasElement, unknown>): void => {
      const factor = transform.k / last.k;
      const shifts = [transform.x - factor * last.x, transform.y - factor * last.y];
      [this.x, this.y].forEach((axis, index) => {
        const shift = shifts[index] ?? 0;
        if (factor === 1) axis.offset += shift;
        else axis.zoom(factor, shift / (1 - factor));
      });
      last = transform;
      this.fits = false;
      this.draw();
    };
    select(canvas)
      .call(zoom<HTMLCanvasElement, unknown>().clickDistance(4).on("zoom", move))
      .on("dblclick.zoom", null);
    this.sizes.observe(canvas);
  }

  close(): void {
    this.sizes.disconnect();
    cancelAnimationFrame(this.frame);
  }

  show(layout: Layout, picked: (string | undefined)[]): void {
    // The picked node stays where it is on the screen while others come and go.
    const [before, after] = [this.layout, layout].map(({ byId }) => byId.get(picked[0] ?? ""));
    if (before && after) this.y.offset += (before.row - after.row) * this.y.scale;
    if (after && picked[0] !== this.picked[0] && !this.fits) {
      this.x.reveal(after.column, this.canvas.clientWidth);
      this.y.reveal(after.row, this.canvas.clientHeight);
    }
    [this.layout, this.picked] = [layout, picked];
    this.draw();
  }

  fit(): void {
    this.fits = true;
    this.draw();
  }

  /** Around the picked node, or else the middle. */
  zoom(factor: number): void {
    const picked = this.layout.byId.get(this.picked[0] ?? "");
    this.x.zoom(factor, picked ? this.x.at(picked.column) : this.canvas.clientWidth / 2);
    this.y.zoom(factor, picked ? this.y.at(picked.row) : this.canvas.clientHeight / 2);
    this.fits = false;
    this.draw();
  }

  nearest(left: number, top: number): Placed | undefined {
    let [found, least]: [Placed | undefined, number] = [undefined, 24];
    for (const placed of this.layout.all) {
      const distance = Math.hypot(this.x.at(placed.column) - left, this.y.at(placed.row) - top);
      if (distance < least) [found, least] = [placed, distance];
    }
    return found;
  }

  draw(): void {
    this.frame ||= requestAnimationFrame(() => {
      this.frame = 0;
      this.paint();
    });
  }

  private paint(): void {
    const { canvas, x, y, layout } = this;
    const { clientWidth: width, clientHeight: height } = canvas;
    const pen = canvas.getContext("2d");
    if (!pen) return;
    const [across, down] = [Math.round(width * devicePixelRatio), Math.round(height * devicePixelRatio)];
    if (canvas.width !== across || canvas.height !== down) [canvas.width, canvas.height] = [across, down];
    pen.setTransform(devicePixelRatio, 0, 0, devicePixelRatio, 0, 0);
    pen.clearRect(0, 0, width, height);
    x.measure(layout.columns, width, this.fits);
    y.measure(layout.rows, height, this.fits);

    const shown = this.visible(width, height);
    pen.fillStyle = colour("edge");
    this.paintEdges(pen, shown, width, height);
    pen.fillStyle = colour("accent");
    for (let placed = layout.ranked[0]; placed?.parent; placed = placed.parent)
      this.paintPath(pen, placed, placed.parent);
    this.paintNodes(pen, shown);
    pen.lineWidth = 2;
    this.picked.forEach((id, index) => {
      const placed = layout.byId.get(id ?? "");
      if (!placed) return;
      pen.strokeStyle = colour(index ? "second" : "text");
      pen.beginPath();
      pen.arc(x.at(placed.column), y.at(placed.row), 11, 0, 2 * Math.PI);
      pen.stroke();
    });
  }

  /** Of nodes that would cover each other, the one with the highest score. */
  private visible(width: number, height: number): Placed[] {
    const cells = new Map<number, Placed>();
    for (const placed of this.layout.all) {
      const [left, top] = [this.x.at(placed.column), this.y.at(placed.row)];
      if (left < -this.x.scale || left > width + this.x.scale || top < -10 || top > height + 10) continue;
      const cell = Math.round(left / 3) * 8192 + Math.round(top / 3);
      if ((cells.get(cell)?.share ?? -2) < (placed.share ?? -1)) cells.set(cell, placed);
    }
    return [...cells.values()];
  }

  /** Where the line to a node's children turns. */
  private elbow(parent: Placed): number {
    return Math.round(this.x.at(parent.column + 1) - Math.min(22, this.x.scale / 2));
  }

  private paintEdges(pen: CanvasRenderingContext2D, shown: Placed[], width: number, height: number): void {
    for (const placed of shown) {
      const left = placed.parent ? this.elbow(placed.parent) : this.x.at(placed.column);
      const right = placed.children.length ? this.elbow(placed) : this.x.at(placed.column);
      pen.fillRect(left, Math.round(this.y.at(placed.row)), right - left, 1);
    }
    for (const placed of this.layout.all) {
      const [first, last] = [placed.children[0], placed.children.at(-1)];
      if (!first || !last) continue;
      const [left, top, bottom] = [
        this.elbow(placed),
        Math.max(0, this.y.at(first.row)),
        Math.min(height, this.y.at(last.row)),
      ];
      if (bottom - top >= 1 && left >= 0 && left <= width)
        pen.fillRect(left, Math.round(top), 1, bottom - top + 1);
    }
  }

  private paintPath(pen: CanvasRenderingContext2D, placed: Placed, parent: Placed): void {
    const [left, turn, right] = [this.x.at(parent.column), this.elbow(parent), this.x.at(placed.column)];
    const [from, to] = [Math.round(this.y.at(parent.row)), Math.round(this.y.at(placed.row))];
    pen.fillRect(left, from - 1, turn - left + 1, 2);
    pen.fillRect(turn - 1, Math.min(from, to), 2, Math.abs(to - from));
    pen.fillRect(turn - 1, to - 1, right - turn, 2);
  }

  private paintNodes(pen: CanvasRenderingContext2D, shown: Placed[]): void {
    const radius = Math.max(2, Math.min(7, this.x.scale / 2.5, this.y.scale / 2.2));
    const [plain, text, surface] = [colour("muted"), colour("text"), colour("surface")];
    const letters = this.y.scale >= 15 ? Math.floor((this.x.scale - 44) / 7) : 0;
    pen.font = "12px system-ui, sans-serif";
    for (const { node, column, row, share, children } of shown) {
      const [left, top] = [this.x.at(column), this.y.at(row)];
      pen.fillStyle = share === undefined ? plain : (PALETTE[Math.round(share * 63)] ?? plain);
      if (node.kind === "sandbox" || radius < 3) {
        pen.fillRect(left - radius, top - radius, 2 * radius, 2 * radius);
      } else {
        pen.beginPath();
        pen.arc(left, top, radius, 0, 2 * Math.PI);
        pen.fill();
      }
      if (letters < 4) continue;
      const name = node.name ?? (node.kind === "checkpoint" ? node.labels.action : null) ?? titleOf(node);
      const whole = `${node.score === null ? "" : `${number(node.score)}  `}${name}`;
      const most = children.length ? letters : Math.max(letters, 16);
      const label = whole.length > most ? `${whole.slice(0, most - 1)}…` : whole;
      pen.fillStyle = surface;
      pen.fillRect(left + radius + 4, top - 7, pen.measureText(label).width + 4, 14);
      pen.fillStyle = text;
      pen.fillText(label, left + radius + 6, top + 4);
    }
  }
}
