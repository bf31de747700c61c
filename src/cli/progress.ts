import { createLogUpdate } from "log-update";
import type { ProgressEvent } from "../util/progress.ts";
import { formatBytes, formatDuration, stripControlCharacters, wrapText } from "./text.ts";

type Progress = ProgressEvent & { type: "progress" };

const LOG_INTERVAL_SECONDS = 10;

/** On a TTY, redraws a status line and previews of the drafts. Otherwise logs a line every `LOG_INTERVAL_SECONDS`. */
export class ProgressDisplay {
  private readonly logUpdate = process.stderr.isTTY ? createLogUpdate(process.stderr) : undefined;
  private readonly tasks = new Map<string, { startTime: number; initialDone: number; lastLogTime: number }>();
  private statusLine = "";
  private previews: string[] = [];
  private redrawTimer?: NodeJS.Timeout;

  get isLive(): boolean {
    return this.logUpdate !== undefined;
  }

  show(event: ProgressEvent): void {
    if (event.type !== "progress") {
      this.printLine(event.type === "warning" ? `Warning: ${event.message}` : event.message);
      return;
    }
    const now = performance.now() / 1000;
    const task = this.tasks.getOrInsert(event.task, { startTime: now, initialDone: event.done, lastLogTime: now });
    const statusLine = formatProgress(event, event.done - task.initialDone, now - task.startTime);
    const isFinished = event.done >= event.total;
    if (isFinished) this.tasks.delete(event.task);
    this.statusLine = isFinished ? "" : statusLine;
    if (isFinished || (!this.logUpdate && now - task.lastLogTime >= LOG_INTERVAL_SECONDS)) {
      task.lastLogTime = now;
      this.printLine(statusLine);
    } else this.scheduleRedraw();
  }

  /** Shows the last lines of draft `index` while it is being generated. */
  showPreview(index: number, text: string): void {
    this.previews[index] = text;
    this.scheduleRedraw();
  }

  /** Erases the status line and the previews, before the result is printed. */
  clear(): void {
    this.statusLine = "";
    this.previews = [];
    this.logUpdate?.clear();
  }

  /** Keeps the last frame, so that a failed job leaves its partial drafts on the screen. */
  [Symbol.dispose](): void {
    clearTimeout(this.redrawTimer);
    if (this.renderFrame()) this.logUpdate?.(this.renderFrame());
    this.logUpdate?.done();
  }

  private printLine(statusLine: string): void {
    this.logUpdate?.clear();
    process.stderr.write(`${stripControlCharacters(statusLine)}\n`);
    this.scheduleRedraw();
  }

  private scheduleRedraw(): void {
    if (!this.logUpdate) return;
    this.redrawTimer ??= setTimeout(() => {
      this.redrawTimer = undefined;
      if (this.renderFrame()) this.logUpdate?.(this.renderFrame());
    }, 100);
  }

  /** Divides the terminal's rows equally among the previews. A longer preview shows only its last rows. */
  private renderFrame(): string {
    const width = process.stderr.columns || 80;
    const height = process.stderr.rows || 24;
    const rowsPerPreview = Math.max(1, Math.floor((height - 2) / this.previews.length) - 1);
    const texts = this.previews.flatMap((text, i) =>
      wrapText(text, width - 6)
        .slice(-rowsPerPreview)
        .map((row, rowIndex) => (rowIndex === 0 ? `${i + 1}.` : "").padEnd(5) + row),
    );
    return stripControlCharacters([this.statusLine, ...texts].filter(Boolean).join("\n"));
  }
}

function formatProgress(
  { task, done, total, unit, metrics = {} }: Progress,
  completedCount: number,
  seconds: number,
): string {
  const rate = completedCount / seconds;
  const amount = {
    bytes: `${formatBytes(done)} of ${formatBytes(total)}`,
    percent: `${Math.round(done)}%`,
    steps: `step ${done}/${total}`,
    samples: `${done}/${total}`,
  };
  const speed = {
    bytes: `${formatBytes(rate)}/s`,
    percent: "",
    steps: `${(1 / rate).toFixed(1)} s/step`,
    samples: `${rate.toFixed(1)}/s`,
  };
  const timing =
    completedCount > 0
      ? [
          speed[unit],
          done < total ? `${formatDuration((total - done) / rate)} left` : `took ${formatDuration(seconds)}`,
        ]
      : [];
  const metricTexts = Object.entries(metrics).map(
    ([name, value]) => `${name.replaceAll("_", " ")} ${Number(value.toPrecision(3))}`,
  );
  return [`${task}: ${amount[unit]}`, ...timing, ...metricTexts].filter(Boolean).join(", ");
}
