// Runs the workloads of `--device cuda`, one process at a time on the device. A failure affects its own row only.
import { availableParallelism } from "node:os";
import { join } from "node:path";
import { describeGpu, monitorGpu } from "./gpu-monitor.mjs";
import { formatGpuReport, summarizeWorkload } from "./gpu-report.mjs";
import { createModelFiles, getModelConfig } from "./model-shapes.mjs";
import { startMeasurement } from "./process.mjs";
import { writeRandomModel } from "./random-model.mjs";
import { getOrCreate, installPython } from "./setup.mjs";

/** A first use would compile the tuned CPU kernels, which takes minutes and which no workload here times. */
const OUR_ENVIRONMENT = { DPWRITER_KERNELS: "prebuilt" };
const PEER_ENVIRONMENT = {
  HF_HUB_OFFLINE: "1",
  // A KV cache that grows by concatenation would otherwise fragment the allocator, and inflate the peer's memory.
  PYTORCH_ALLOC_CONF: "expandable_segments:True",
};

/** Peer processes that import their libraries on idle cores, ahead of the workloads that they will run. */
class PeerQueue {
  #waiting = [];

  constructor(interpreter, expectedCount) {
    this.interpreter = interpreter;
    this.unstartedCount = expectedCount;
    for (let index = 0; index < Math.min(3, Math.floor(availableParallelism() / 4)); index++) this.#startAhead();
  }

  #start() {
    this.unstartedCount--;
    return startMeasurement(this.interpreter, [join(import.meta.dirname, "peer.py"), "-"], PEER_ENVIRONMENT);
  }

  #startAhead() {
    if (this.unstartedCount > 0) this.#waiting.push(this.#start());
  }

  take() {
    this.#startAhead();
    return this.#waiting.shift() ?? this.#start();
  }

  [Symbol.dispose]() {
    for (const measurement of this.#waiting) measurement.cancel();
  }
}

/** Starts to write the models that `workloads` name, and returns a promise of each one's directory. */
function startWritingModels(workloads, isSmoke) {
  const names = new Set(workloads.flatMap(({ model, rewardModel }) => (rewardModel ? [model, rewardModel] : model)));
  const directories = {};
  let previous;
  for (const name of names) {
    const write = (directory) => writeRandomModel(directory, createModelFiles(getModelConfig(name, isSmoke)));
    // One at a time, so that the first workload can start early. A workload reports its own model's error.
    directories[name] = Promise.resolve(previous).then(() =>
      getOrCreate(`${isSmoke ? "smoke" : "gpu"}-${name}`, write),
    );
    previous = directories[name].catch(() => {});
  }
  return directories;
}

/** Prints the result of `action`, or its error, as one line of JSON on stderr, and returns it. */
async function logResult(labels, action) {
  const start = performance.now();
  const result = await action().catch((error) => ({ error: error.message }));
  console.error(JSON.stringify({ ...labels, ...result, wallSeconds: Math.round(performance.now() - start) / 1000 }));
  return result;
}

/** `bandwidth` is in bytes per second, and is measured if it is absent and a workload needs it. */
export async function runGpuSuite(workloads, options) {
  const { device, backend, isSmoke, roundCount, hasPeer, timeoutSeconds } = options;
  const machine = device === "cuda" ? await describeGpu() : `CPU, ${availableParallelism()} cores`;
  const measuresBandwidth = !options.bandwidth && workloads.some(({ kind }) => kind === "decode");
  const peerRunCount = (hasPeer ? roundCount * workloads.filter(({ peer }) => peer).length : 0) + measuresBandwidth;
  using peers = new PeerQueue(peerRunCount > 0 && (await installPython()), peerRunCount);
  const directories = startWritingModels(workloads, isSmoke);

  async function runSide(startProcess, workload) {
    const input = JSON.stringify({
      ...workload,
      device,
      dtype: "bfloat16",
      threads: isSmoke ? 1 : availableParallelism(),
      local: { ...workload.local, ...(backend && { backend }) },
      model: await directories[workload.model],
      rewardModel: await directories[workload.rewardModel],
    });
    const run = () => startProcess().finish(input, timeoutSeconds ?? workload.timeoutSeconds ?? 120);
    return device === "cuda" ? monitorGpu(run) : run();
  }
  const runOurs = (workload) =>
    runSide(
      () => startMeasurement(process.execPath, [join(import.meta.dirname, "ours.mjs"), "-"], OUR_ENVIRONMENT),
      workload,
    );
  const runPeer = (workload) =>
    runSide(() => peers.take(), workload).catch(async (error) => {
      if (!error.message.includes("OutOfMemoryError") || !workload.microBatchSize) throw error;
      const fallback =
        workload.microBatchSize > 1 ? { microBatchSize: workload.microBatchSize / 2 } : { gradientCheckpointing: true };
      return { ...(await runSide(() => peers.take(), { ...workload, ...fallback })), fallback };
    });

  const runs = [];
  for (const workload of workloads) {
    const [ours, peer] = [[], []];
    for (let round = 1; round <= roundCount; round++) {
      ours.push(await logResult({ name: workload.name, side: "ours", round }, () => runOurs(workload)));
      if (hasPeer && workload.peer)
        peer.push(await logResult({ name: workload.name, side: "peer", round }, () => runPeer(workload)));
    }
    runs.push({ workload, ours, peer });
  }
  const copy = measuresBandwidth ? await logResult({ name: "bandwidth" }, () => runPeer({ kind: "bandwidth" })) : {};
  const bandwidth = options.bandwidth ?? copy.bytesPerSecond;

  const rows = runs.flatMap((run) => summarizeWorkload(run, getModelConfig(run.workload.model, isSmoke), bandwidth));
  const result = { machine, isSmoke, bandwidth, workloads: rows };
  const hasFailed = Boolean(copy.error) || rows.some(({ errors }) => errors.length > 0);
  return { result, report: formatGpuReport(result), hasFailed };
}
