// A plot of horizontal bars.

import { BarController, BarElement, CategoryScale, Chart, Legend, LinearScale, Tooltip } from "chart.js";
import { useEffect, useRef } from "preact/hooks";
import { useStore } from "./store";
import { colour, isDark } from "./theme";

Chart.register(BarController, BarElement, CategoryScale, Legend, LinearScale, Tooltip);

interface Props {
  label: string;
  unit: string;
  names: string[];
  /** One or two, by their titles. */
  series: Record<string, number[]>;
  stacked?: boolean;
}

export function Bars({ label, unit, names, series, stacked = false }: Props) {
  const canvas = useRef<HTMLCanvasElement>(null);
  const chart = useRef<Chart<"bar"> | null>(null);
  useStore(isDark);
  useEffect(() => () => chart.current?.destroy(), []);
  useEffect(() => {
    if (!canvas.current) return;
    chart.current ??= new Chart(canvas.current, { type: "bar", data: { datasets: [] } });
    const color = colour("muted");
    const datasets = Object.entries(series).map(([label, data], place) => {
      return { label, data, backgroundColor: colour(place ? "second" : "accent"), maxBarThickness: 22 };
    });
    chart.current.data = { labels: names, datasets };
    chart.current.options = {
      indexAxis: "y",
      animation: false,
      responsive: true,
      maintainAspectRatio: false,
      plugins: { legend: { labels: { color } } },
      scales: {
        x: {
          stacked,
          ticks: { color },
          grid: { color: colour("line") },
          title: { display: true, text: unit, color },
        },
        y: { stacked, ticks: { color, autoSkip: false }, grid: { display: false } },
      },
    };
    chart.current.resize();
    chart.current.update();
  });
  return (
    <div class="plot" role="img" aria-label={label} style={{ height: `${110 + 30 * names.length}px` }}>
      <canvas ref={canvas} />
    </div>
  );
}
