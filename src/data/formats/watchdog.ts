// Kills this process when it exceeds a memory or CPU time limit. It polls from a thread, because a decoder that loops
// blocks the main one. CPU time, unlike wall time, does not depend on the machine's load or on a slow consumer.
import { writeSync } from "node:fs";
import { totalmem } from "node:os";
import { isMainThread, Worker, workerData } from "node:worker_threads";

const POLL_INTERVAL_MS = 20;
const MEMORY_LIMIT = { baseBytes: 768e6, perInputByte: 100, machineFraction: 0.8 };

/** Indices into the array that the threads share. */
const MAX_MEMORY_BYTES = 0;
const MAX_CPU_SECONDS = 1;
const START_CPU_SECONDS = 2;

export interface DecodeLimits {
  /** The compressed bytes that are decoded at once. They determine the memory limit. */
  inputBytes: number;
  /** The maximum CPU time between two batches of rows. */
  cpuSeconds: number;
}

export class Watchdog {
  private readonly state = new Float64Array(new SharedArrayBuffer(3 * Float64Array.BYTES_PER_ELEMENT)).fill(Infinity);

  constructor() {
    new Worker(import.meta.filename, { workerData: this.state, execArgv: [] }).unref();
  }

  setLimits({ inputBytes, cpuSeconds }: DecodeLimits): void {
    const { baseBytes, perInputByte, machineFraction } = MEMORY_LIMIT;
    const machineBytes = Math.min(totalmem(), process.constrainedMemory() || Infinity);
    this.restartTimer();
    this.state[MAX_MEMORY_BYTES] = Math.min(baseBytes + perInputByte * inputBytes, machineFraction * machineBytes);
    this.state[MAX_CPU_SECONDS] = cpuSeconds;
  }

  restartTimer(): void {
    this.state[START_CPU_SECONDS] = getCpuSeconds();
  }
}

function getCpuSeconds(): number {
  const { user, system } = process.cpuUsage();
  return (user + system) / 1e6;
}

function findExceededLimit(state: Float64Array): string | undefined {
  if (process.memoryUsage.rss() > state[MAX_MEMORY_BYTES]) {
    return `${Math.round(state[MAX_MEMORY_BYTES] / 1e6)} MB of memory`;
  }
  const isOverdue = getCpuSeconds() - state[START_CPU_SECONDS] > state[MAX_CPU_SECONDS];
  return isOverdue ? `${Math.round(state[MAX_CPU_SECONDS])} s of CPU time` : undefined;
}

if (!isMainThread) {
  const parentPid = process.ppid;
  setInterval(() => {
    if (process.ppid !== parentPid) process.kill(process.pid, "SIGKILL");
    const limit = findExceededLimit(workerData);
    if (!limit) return;
    try {
      // A worker's `process.stdout` goes through the blocked main thread.
      writeSync(1, `decoding exceeded the limit of ${limit}`);
    } finally {
      process.kill(process.pid, "SIGKILL");
    }
  }, POLL_INTERVAL_MS);
}
