// Samples the GPU's used memory and utilization with nvidia-smi, from outside the process that is measured.
import { execFile, spawn } from "node:child_process";
import { text } from "node:stream/consumers";
import { promisify } from "node:util";

const SAMPLE_FIELDS = "timestamp,memory.used,utilization.gpu";
const INTERVAL_MS = 100;
/** The driver averages utilization over a trailing period, so earlier samples include time before an interval. */
const UTILIZATION_LAG_MS = 200;

const createQuery = (fields) => [
  `--id=${process.env.CUDA_VISIBLE_DEVICES?.split(",")[0] || 0}`,
  `--query-gpu=${fields}`,
  "--format=csv,noheader,nounits",
];

const queryGpu = async (fields) => (await promisify(execFile)("nvidia-smi", createQuery(fields))).stdout.trim();

function parseSample(line) {
  const [timestamp, mebibytes, percent] = line.split(",");
  return { time: Date.parse(timestamp), bytes: mebibytes * 2 ** 20, utilization: percent / 100 };
}

export async function describeGpu() {
  const [name, mebibytes, driver] = (await queryGpu("name,memory.total,driver_version")).split(", ");
  return `${name}, ${mebibytes} MiB, driver ${driver}`;
}

/**
 * Calls `action` and adds to its result `memory`, the peak bytes above those in use before, and `gpuBusyFraction`, the
 * mean utilization from the result's `startTime` to its `endTime`. Each of the result's `cases` gets the latter too.
 */
export async function monitorGpu(action) {
  const baseline = parseSample(await queryGpu(SAMPLE_FIELDS));
  const monitor = spawn("nvidia-smi", [...createQuery(SAMPLE_FIELDS), `--loop-ms=${INTERVAL_MS}`], {
    stdio: ["ignore", "pipe", "inherit"],
  });
  const output = text(monitor.stdout);
  const result = await action().finally(() => monitor.kill("SIGINT"));
  const samples = (await output)
    .split("\n")
    .map(parseSample)
    .filter(({ bytes }) => Number.isFinite(bytes));
  const addBusyFraction = (interval) => {
    const inside = samples.filter(
      ({ time }) => time >= interval.startTime + UTILIZATION_LAG_MS && time <= interval.endTime,
    );
    return { ...interval, gpuBusyFraction: inside.reduce((total, s) => total + s.utilization, 0) / inside.length };
  };
  return {
    ...addBusyFraction(result),
    cases: result.cases?.map(addBusyFraction),
    memory: Math.max(...samples.map(({ bytes }) => bytes)) - baseline.bytes,
  };
}
