// Runs the CPU workloads. Each round runs our side and the peer's in turn.
import { execFileSync } from "node:child_process";
import { availableParallelism } from "node:os";
import { join } from "node:path";
import { formatTable } from "../src/cli/text.ts";
import { doctor } from "../src/index.ts";
import { readModelConfig } from "../src/model/config/model-config.ts";
import { sum } from "../src/util/numbers.ts";
import { runMeasurement } from "./process.mjs";
import { exportSmolGguf, getOrCreate, installLlamaServer, installPython, prepareModel } from "./setup.mjs";
import { computeMedian, formatNumber } from "./statistics.mjs";
import { MAIN_WORKLOADS } from "./workloads.mjs";

const resolveBenchPath = (...parts) => join(import.meta.dirname, ...parts);

/** Returns a function for each side (ours, prebuilt, peer) that runs the workload once. */
async function createRunners(workload) {
  if (workload.directory) {
    const [script, size] = workload.generator;
    const file = await getOrCreate(`${workload.name}.jsonl`, (path) =>
      execFileSync(process.execPath, [resolveBenchPath(workload.directory, script), path, size]),
    );
    const interpreter = await installPython();
    return {
      ours: () => runMeasurement(process.execPath, [resolveBenchPath(workload.directory, "ours.mjs"), file]),
      peer: () => runMeasurement(interpreter, [resolveBenchPath(workload.directory, "peer.py"), file]),
    };
  }
  const serializeWorkload = (extra) => JSON.stringify({ ...workload, threads: availableParallelism(), ...extra });
  const ours = (env) => runMeasurement(process.execPath, [resolveBenchPath("ours.mjs"), serializeWorkload()], env);
  const runners = {
    ours,
    prebuilt: MAIN_WORKLOADS.some(({ name }) => name === workload.name)
      ? () => ours({ DPWRITER_KERNELS: "prebuilt" })
      : undefined,
  };
  if (workload.name === "rollout-llama") {
    const extra = {
      server: await installLlamaServer(),
      // conda-forge's build multiplies through MKL, which takes f32 as it is and converts any other type for each token.
      gguf: await exportSmolGguf(process.env.BENCH_LLAMA_TYPE ?? "f32"),
      serverArgs: (process.env.BENCH_LLAMA_ARGS ?? "-c 16384 --kv-unified").split(" "),
    };
    return {
      ...runners,
      peer: () => runMeasurement(process.execPath, [resolveBenchPath("llama.mjs"), serializeWorkload(extra)]),
    };
  }
  const interpreter = workload.peer && (await installPython());
  return {
    ...runners,
    peer: interpreter && (() => runMeasurement(interpreter, [resolveBenchPath("peer.py"), serializeWorkload()])),
  };
}

/** The FLOPs of the matmuls with the model's weights: a lower bound for any implementation. */
async function countMatmulFlops(workload) {
  if (!["rollout", "rl", "sft"].includes(workload.kind)) return Number.NaN;
  const { layerCount, hiddenSize, intermediateSize, headCount, kvHeadCount, headDim, vocabSize } =
    await readModelConfig(workload.model);
  const flopsPerToken = 2 * layerCount * hiddenSize * (3 * intermediateSize + 2 * (headCount + kvHeadCount) * headDim);
  const countPassFlops = (tokens, outputs) => tokens * flopsPerToken + outputs * 2 * hiddenSize * vocabSize;
  if (workload.kind === "sft")
    return (
      workload.steps *
      (workload.full ? 3 : 2) *
      countPassFlops(workload.tokens, workload.tokens - workload.promptTokens)
    );
  const candidates = workload.aspects && workload.branchFactor + (workload.aspects - 1) * 8 * workload.perParent;
  const sampled = candidates * workload.aspectTokens + sum(workload.finish);
  const trained = 8 * workload.aspects * workload.aspectTokens + sum(workload.finish);
  return (
    workload.prompts *
    (countPassFlops(workload.promptTokens + sampled, sampled) +
      (workload.kind === "rl" ? 3 * countPassFlops(workload.promptTokens + trained, trained) : 0))
  );
}

export async function runCpuSuite(selectedWorkloads, { roundCount, runsPrebuilt }) {
  const { kernels, devices, cores } = await doctor();
  const workloads = [];
  for (const definition of selectedWorkloads) {
    const workload = { ...definition, model: definition.model && (await prepareModel(definition.model)) };
    const runners = await createRunners(workload);
    const ours = [];
    const peer = [];
    for (let round = 0; round < roundCount; round++) {
      ours.push(await runners.ours());
      if (runners.peer) peer.push(await runners.peer());
      console.error(
        `${workload.name}: ours ${ours[round].seconds.toFixed(2)} s, peer ${peer[round]?.seconds.toFixed(2) ?? "-"} s`,
      );
    }
    const prebuilt = runsPrebuilt ? await runners.prebuilt?.() : undefined;
    const ratios = peer.map(({ seconds }, round) => seconds / ours[round].seconds);
    workloads.push({
      name: workload.name,
      peer: workload.peer,
      ratio: computeMedian(ratios),
      memoryRatio: computeMedian(ours, "memory") / computeMedian(peer, "memory"),
      spread: [Math.min(...ratios), Math.max(...ratios)],
      seconds: { ours: computeMedian(ours, "seconds"), peer: computeMedian(peer, "seconds") },
      memory: { ours: computeMedian(ours, "memory"), peer: computeMedian(peer, "memory") },
      prebuiltRatio: computeMedian(peer, "seconds") / prebuilt?.seconds,
      floorShare:
        (await countMatmulFlops(workload)) / (devices[0].gigaflops * cores * 1e9) / computeMedian(ours, "seconds"),
      typescriptShare: computeMedian(ours, "typescript"),
    });
  }

  const rows = workloads.map((result) => [
    result.name,
    result.peer ?? "-",
    ...[result.seconds.ours, result.seconds.peer].map((value) => formatNumber(value, 2)),
    `${formatNumber(result.ratio, 2)} (${result.spread.map((value) => formatNumber(value, 2)).join(" to ")})`,
    formatNumber(result.prebuiltRatio, 2),
    ...[result.memory.ours / 1e9, result.memory.peer / 1e9, result.memoryRatio].map((value) => formatNumber(value, 2)),
    ...[result.floorShare, result.typescriptShare].map((value) => formatNumber(100 * value, 0, "%")),
  ]);
  const header = [
    "",
    "Peer",
    "Ours, s",
    "Peer, s",
    "Ratio (spread)",
    "Prebuilt",
    "Ours, GB",
    "Peer, GB",
    "Memory",
    "Floor",
    "TypeScript",
  ];
  const machine = `${devices[0].description}, ${cores} cores, ${kernels.name} kernels at ${Math.round(devices[0].gigaflops)} GFLOP/s a thread`;
  return { result: { workloads }, report: `${machine}\n${formatTable([header, ...rows])}` };
}
