// npm run bench -- [--only NAME,…] [--rounds N] [--json] [--wide] [--no-prebuilt]
// npm run bench -- --device cuda [--only NAME,…] [--rounds N] [--json] [--no-peer] [--bandwidth GB_PER_SECOND]
//                  [--paper-prompts N] [--timeout SECONDS] [--backend NAME] [--smoke]
// --smoke runs the GPU workloads at a tiny scale, on the CPU unless --device is cuda.
import { parseArgs } from "node:util";
import { runCpuSuite } from "./cpu-suite.mjs";
import { runGpuSuite } from "./gpu-suite.mjs";
import { listGpuWorkloads } from "./gpu-workloads.mjs";
import { LARGE_WORKLOADS, MAIN_WORKLOADS, WIDE_WORKLOADS } from "./workloads.mjs";

const options = {
  device: { type: "string", default: "cpu" },
  only: { type: "string" },
  rounds: { type: "string" },
  json: { type: "boolean" },
  wide: { type: "boolean" },
  "no-prebuilt": { type: "boolean" },
  "no-peer": { type: "boolean" },
  bandwidth: { type: "string" },
  "paper-prompts": { type: "string" },
  timeout: { type: "string" },
  backend: { type: "string" },
  smoke: { type: "boolean", default: false },
};
const { values: flags } = parseArgs({ options });

function fail(message) {
  console.error(message);
  process.exit(2);
}

function parsePositiveInteger(flag) {
  if (flags[flag] === undefined) return undefined;
  if (!/^[1-9]\d*$/.test(flags[flag])) fail(`--${flag} must be a positive integer; received ${flags[flag]}`);
  return Number(flags[flag]);
}

function rejectFlags(names, reason) {
  for (const name of names) if (flags[name] !== undefined) fail(`--${name} ${reason}`);
}

function selectWorkloads(available, defaults) {
  const findWorkload = (name) =>
    available.find((workload) => workload.name === name) ??
    fail(`No workload is named ${name}. There are: ${available.map((workload) => workload.name).join(", ")}`);
  return flags.only?.split(",").map(findWorkload) ?? defaults;
}

function runSuite() {
  const { device, backend, smoke: isSmoke } = flags;
  if (!["cpu", "cuda"].includes(device)) fail(`--device must be cpu or cuda; received ${device}`);
  if (device === "cpu" && !isSmoke) {
    rejectFlags(["no-peer", "bandwidth", "paper-prompts", "timeout", "backend"], "needs --device cuda or --smoke");
    return runCpuSuite(
      selectWorkloads(
        [...MAIN_WORKLOADS, ...WIDE_WORKLOADS, ...LARGE_WORKLOADS],
        flags.wide ? [...MAIN_WORKLOADS, ...WIDE_WORKLOADS] : MAIN_WORKLOADS,
      ),
      {
        roundCount: parsePositiveInteger("rounds") ?? 3,
        runsPrebuilt: !flags["no-prebuilt"],
      },
    );
  }
  rejectFlags(["wide", "no-prebuilt"], "applies to the CPU workloads only");
  const paperPromptCount = parsePositiveInteger("paper-prompts") ?? (isSmoke ? 2 : 4);
  const workloads = listGpuWorkloads({ isSmoke, paperPromptCount });
  return runGpuSuite(selectWorkloads(workloads, workloads), {
    device,
    backend,
    isSmoke,
    roundCount: parsePositiveInteger("rounds") ?? 1,
    hasPeer: !flags["no-peer"],
    bandwidth: flags.bandwidth && parsePositiveInteger("bandwidth") * 1e9,
    timeoutSeconds: parsePositiveInteger("timeout"),
  });
}

const { result, report, hasFailed } = await runSuite();
console[flags.json ? "error" : "log"](report);
if (flags.json) console.log(JSON.stringify(result));
if (hasFailed) process.exitCode = 1;
