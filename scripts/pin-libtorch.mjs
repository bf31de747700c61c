// Regenerates the libtorch pins from PyPI: npm run build && node scripts/pin-libtorch.mjs 2.16.0
// It downloads PyTorch's wheel and the NVIDIA wheels that it requires, for each platform (about 5 GB, kept in
// .cache/wheels), and pins those that libtorch_cpu.so and libtorch_cuda.so link against. It needs readelf and grep.
import { execFileSync } from "node:child_process";
import { mkdirSync, mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { basename, join } from "node:path";
import { ZipFile } from "node:zlib";
import { extractWheel } from "../src/engine/local/backends/torch/install/extract-wheel.ts";
import { createWheelSource } from "../src/engine/local/backends/torch/install/package-index.ts";
import { downloadAndVerify } from "../src/util/download.ts";
import { sum } from "../src/util/numbers.ts";

const MACHINES_BY_PLATFORM = { "linux-x64": "x86_64", "linux-arm64": "aarch64" };
const INDEX_URL = new URL("https://pypi.org/simple/");
const PINS_PATH = join(import.meta.dirname, "../src/engine/local/backends/torch/install/pins.json");
const WHEEL_DIRECTORY = join(import.meta.dirname, "../.cache/wheels");
/** Libraries that every glibc distribution provides. */
const SYSTEM_LIBRARY_PATTERN = /^(ld-linux.*|lib(c|m|dl|rt|pthread|util|z|gcc_s|stdc\+\+))\.so/;

/** Downloads a release's wheel for `machine`. libtorch does not depend on the Python version, so any tag serves. */
async function downloadWheel(project, version, machine) {
  const headers = { accept: "application/vnd.pypi.simple.v1+json" };
  const response = await fetch(new URL(`${project}/`, INDEX_URL), { headers });
  if (!response.ok) throw new Error(`PyPI responded with HTTP ${response.status} for ${project}`);
  const pattern = new RegExp(`-${RegExp.escape(version)}-[^-]+-(none|cp\\d+)-(any|manylinux.*_${machine})\\.whl$`);
  const file = (await response.json()).files.findLast(({ filename, yanked }) => !yanked && pattern.test(filename));
  if (!file) throw new Error(`PyPI has no wheel of ${project} ${version} for ${machine}`);
  const wheel = { project, filename: file.filename, size: file.size, sha256: file.hashes.sha256 };
  console.error(wheel.filename);
  await downloadAndVerify(createWheelSource({ url: INDEX_URL }, wheel), join(WHEEL_DIRECTORY, wheel.filename), {});
  return wheel;
}

function readWheelText(wheel, pathSuffix) {
  const archive = ZipFile.openSync(join(WHEEL_DIRECTORY, wheel.filename));
  try {
    const name = archive.keys().find((key) => key.endsWith(pathSuffix));
    return archive.getSync(name).contentSync().toString();
  } finally {
    archive.closeSync();
  }
}

/** The requirements that have an exact version or a lower bound, which is taken as the version. */
function readRequirements(wheel) {
  const pattern = /^Requires-Dist: ([\w-]+)(?:\[(.*?)\])?[^;\n]*?[=>]=(\d+(?:\.\w+)*)(.*)$/gm;
  return Array.from(readWheelText(wheel, ".dist-info/METADATA").matchAll(pattern), (match) => ({
    project: match[1],
    extras: match[2]?.split(",") ?? [],
    version: match[3],
    requiredByExtra: match[4].match(/extra == ['"](.*?)['"]/)?.[1],
  }));
}

/** The versions of the NVIDIA projects that torch requires, directly or through the extras of cuda-toolkit. */
async function resolveNvidiaVersions(torchWheel, machine) {
  const requirements = readRequirements(torchWheel);
  const toolkit = requirements.find(({ project }) => project === "cuda-toolkit");
  const toolkitWheel = await downloadWheel(toolkit.project, toolkit.version, machine);
  const indirect = readRequirements(toolkitWheel).filter((entry) => toolkit.extras.includes(entry.requiredByExtra));
  const nvidiaRequirements = [...indirect, ...requirements].filter(({ project }) => project.startsWith("nvidia-"));
  return new Map(nvidiaRequirements.map(({ project, version }) => [project, version]));
}

/** The wheels that hold `rootName` and its transitive DT_NEEDED entries. */
function findLinkedWheels(rootName, librariesByName) {
  const names = new Set([rootName]);
  for (const name of names) {
    if (!librariesByName.has(name)) throw new Error(`${rootName} needs ${name}, which no wheel provides`);
    const dynamicSection = execFileSync("readelf", ["-d", librariesByName.get(name).path], { encoding: "utf8" });
    for (const [, dependency] of dynamicSection.matchAll(/\(NEEDED\).*\[(.*)\]/g)) {
      if (!SYSTEM_LIBRARY_PATTERN.test(dependency)) names.add(dependency);
    }
  }
  return new Set(names.values().map((name) => librariesByName.get(name).wheel));
}

/** libtorch_cpu.so embeds the nvcc flags of the build, for `torch.__config__.show()`. */
function readComputeCapabilities(libraryPath) {
  const flags = execFileSync("grep", ["-aoE", "code=sm_[0-9]+", libraryPath], { encoding: "utf8" });
  return [...new Set(flags.match(/\d+/g))].map((digits) => digits / 10).sort((left, right) => left - right);
}

async function createPinnedBuild(torchVersion, machine, outputDirectory) {
  const torchWheel = await downloadWheel("torch", torchVersion, machine);
  const wheels = [torchWheel];
  for (const [project, version] of await resolveNvidiaVersions(torchWheel, machine)) {
    wheels.push(await downloadWheel(project, version, machine));
  }
  const librariesByName = new Map();
  for (const wheel of wheels) {
    const options = { outputDirectory, temporaryPath: join(outputDirectory, "temporary") };
    const fileSizes = await extractWheel(join(WHEEL_DIRECTORY, wheel.filename), options);
    wheel.extractedSize = sum(Object.values(fileSizes));
    for (const path of Object.keys(fileSizes)) {
      librariesByName.set(basename(path), { wheel, path: join(outputDirectory, path) });
    }
  }
  const cpuWheels = findLinkedWheels("libtorch_cpu.so", librariesByName);
  return {
    torchVersion,
    cudaVersion: readWheelText(torchWheel, "torch/version.py").match(/^cuda\b.*= '(.*)'/m)[1],
    computeCapabilities: readComputeCapabilities(librariesByName.get("libtorch_cpu.so").path),
    cpuWheels: [...cpuWheels],
    cudaWheels: [...findLinkedWheels("libtorch_cuda.so", librariesByName).difference(cpuWheels)],
  };
}

const [torchVersion] = process.argv.slice(2);
if (!torchVersion) throw new Error("Usage: node scripts/pin-libtorch.mjs TORCH_VERSION");
mkdirSync(WHEEL_DIRECTORY, { recursive: true });
const pins = {};
for (const [platform, machine] of Object.entries(MACHINES_BY_PLATFORM)) {
  const outputDirectory = mkdtempSync(join(WHEEL_DIRECTORY, "extracted-"));
  try {
    pins[platform] = await createPinnedBuild(torchVersion, machine, outputDirectory);
  } finally {
    rmSync(outputDirectory, { recursive: true });
  }
}
writeFileSync(PINS_PATH, `${JSON.stringify(pins, null, 2)}\n`);
execFileSync("npx", ["biome", "format", "--write", PINS_PATH], { stdio: "inherit" });
