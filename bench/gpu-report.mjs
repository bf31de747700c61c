// Turns the GPU suite's runs into rows of medians, and the rows into tables.
import { formatTable } from "../src/cli/text.ts";
import { sum } from "../src/util/numbers.ts";
import { listTensors } from "./random-model.mjs";
import { computeMedian, formatNumber } from "./statistics.mjs";

const BF16_BYTES = 2;

/** The bytes that a decode step has to read: every weight and every KV entry, once. The embedding is the output head. */
function computeDecodeBytes(config, kvTokenCount) {
  const weightCount = sum(listTensors(config).map(({ elementCount }) => elementCount));
  const kvElementsPerToken = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim;
  return BF16_BYTES * (weightCount + kvTokenCount * kvElementsPerToken);
}

/** One row, or one for each case of a decode workload. `ours` and `peer` hold a result or an error for each round. */
export function summarizeWorkload({ workload, ours, peer }, config, bandwidth) {
  const errors = Object.entries({ ours, peer }).flatMap(([side, results]) =>
    results.filter(({ error }) => error).map(({ error }) => ({ side, message: error })),
  );
  const [ourResults, peerResults] = [ours, peer].map((results) => results.filter(({ error }) => !error));
  const computeMedians = (key) => ({ ours: computeMedian(ourResults, key), peer: computeMedian(peerResults, key) });
  const [seconds, memory] = [computeMedians("seconds"), computeMedians("memory")];

  if (workload.kind === "decode") {
    return workload.cases.map((decodeCase, index) => {
      const results = ourResults.map(({ cases }) => cases[index]);
      const stepSeconds = computeMedian(results, "stepSeconds");
      const boundSeconds = computeDecodeBytes(config, computeMedian(results, "kvTokenCount")) / bandwidth;
      return {
        name: workload.name,
        ...decodeCase,
        stepSeconds,
        boundSeconds,
        boundRatio: stepSeconds / boundSeconds,
        gpuBusyFraction: computeMedian(results, "gpuBusyFraction"),
        errors: index === 0 ? errors : [],
      };
    });
  }
  const phases = ourResults.map(({ phaseSeconds }) => phaseSeconds);
  return {
    name: workload.name,
    peer: peerResults[0]?.peer ?? workload.peer,
    peerFallback: peerResults.find(({ fallback }) => fallback)?.fallback,
    note: workload.note,
    ratio: seconds.peer / seconds.ours,
    memoryRatio: memory.ours / memory.peer,
    seconds,
    memory,
    phaseSeconds: phases[0] && Object.fromEntries(Object.keys(phases[0]).map((k) => [k, computeMedian(phases, k)])),
    gpuBusyFraction: computeMedian(ourResults, "gpuBusyFraction"),
    errors,
  };
}

const formatBusyFraction = (row) => formatNumber(100 * row.gpuBusyFraction, 0, "%");

const WORKLOAD_COLUMNS = {
  "": (row) => row.name,
  Peer: (row) => row.peer ?? "-",
  "Ours, s": (row) => formatNumber(row.seconds.ours, 2),
  "Peer, s": (row) => formatNumber(row.seconds.peer, 2),
  Ratio: (row) => formatNumber(row.ratio, 2),
  "Ours, GB": (row) => formatNumber(row.memory.ours / 1e9, 1),
  "Peer, GB": (row) => formatNumber(row.memory.peer / 1e9, 1),
  Memory: (row) => formatNumber(row.memoryRatio, 2),
  "GPU busy": formatBusyFraction,
};

const DECODE_COLUMNS = {
  "": (row) => row.name,
  Sequences: (row) => `${row.sequenceCount}`,
  Prefix: (row) => `${row.prefixTokens}`,
  "Step, ms": (row) => formatNumber(1000 * row.stepSeconds, 2),
  "Bound, ms": (row) => formatNumber(1000 * row.boundSeconds, 2),
  "Step / bound": (row) => formatNumber(row.boundRatio, 2),
  "GPU busy": formatBusyFraction,
};

function formatColumns(columns, rows) {
  const cells = rows.map((row) => Object.values(columns).map((formatCell) => formatCell(row)));
  return rows.length > 0 ? formatTable([Object.keys(columns), ...cells]) : "";
}

function formatNotes({ name, note, phaseSeconds, peerFallback, errors }) {
  const phases = Object.entries(phaseSeconds ?? {}).map(([phase, seconds]) => `${phase} ${seconds.toFixed(2)} s`);
  const notes = [
    note,
    phases.join(", "),
    peerFallback && `the peer ran out of memory, and ran again with ${JSON.stringify(peerFallback)}`,
    ...errors.map(({ side, message }) => `FAILED (${side}): ${message.split("\n")[0]}`),
  ].filter(Boolean);
  return notes.length > 0 ? [`${name}: ${notes.join("; ")}`] : [];
}

export function formatGpuReport({ machine, isSmoke, bandwidth, workloads }) {
  const heading = [
    machine,
    bandwidth && `copy bandwidth ${Math.round(bandwidth / 1e9)} GB/s`,
    isSmoke && "smoke test: tiny shapes, so the times are not measurements",
  ];
  const rows = Object.groupBy(workloads, (row) => ("stepSeconds" in row ? "decode" : "other"));
  const sections = [
    heading.filter(Boolean).join("; "),
    formatColumns(WORKLOAD_COLUMNS, rows.other ?? []),
    formatColumns(DECODE_COLUMNS, rows.decode ?? []),
    workloads.flatMap(formatNotes).join("\n"),
  ];
  return sections.filter(Boolean).join("\n\n");
}
