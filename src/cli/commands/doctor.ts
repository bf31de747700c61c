import type { Command } from "@commander-js/extra-typings";
import type { Diagnosis } from "../../index.ts";
import { runJob } from "../job.ts";
import { formatExamples, JSON_OPTION } from "../options.ts";
import { formatBytes } from "../text.ts";

export function addDoctorCommand(program: Command): void {
  program
    .command("doctor")
    .description("Test this machine's devices and kernels, and report what is missing.")
    .option("--rebuild", "recompile the CPU kernels")
    .option(...JSON_OPTION)
    .addHelpText("after", formatExamples("doctor"))
    .action((flags) => runJob(flags, formatDiagnosis, (api, job) => api.doctor({ ...job, rebuild: flags.rebuild })));
}

function formatDiagnosis(diagnosis: Diagnosis): string {
  const { platform, node, cores, memory, kernels, devices, libtorch, auto, caches } = diagnosis;
  const freeMemory = `${formatBytes(memory.free)} of ${formatBytes(memory.total)} free`;
  const rows = [
    ["Machine", `${platform}, Node ${node}, ${cores} cores, ${freeMemory}`],
    ["Kernels", `${kernels.name}: ${kernels.note}`],
    ...devices.map((device) => [device.kind, formatDevice(device)]),
    ["libtorch", formatLibtorch(libtorch)],
    ["Picks", auto],
    ["Models", caches.models],
    ["Cache", caches.dpwriter],
  ];
  return rows.map(([label, text]) => `${label.padEnd(9)}${text}`).join("\n");
}

function formatDevice({ kind, description, memoryBytes, gigaflops, problem }: Diagnosis["devices"][number]): string {
  const name = memoryBytes === undefined ? description : `${description}, ${formatBytes(memoryBytes)}`;
  if (problem) return memoryBytes === undefined ? problem : `${name}: ${problem}`;
  if (gigaflops === undefined) return `${name}, not tested until libtorch is installed`;
  return `${name}, passed, ${Math.round(gigaflops)} GFLOP/s${kind === "cpu" ? " a thread" : ""}`;
}

function formatLibtorch({ kind, directory, downloadBytes, problem }: Diagnosis["libtorch"]): string {
  if (problem) return problem;
  if (directory) return `installed for ${kind} in ${directory}`;
  const trigger = kind === "cuda" ? "a cuda device" : "local.backend=torch";
  return `not installed; the first use of ${trigger} downloads ${formatBytes(downloadBytes)}`;
}
