// The builds of ggml that come with node-llama-cpp, one package for each platform and kind of GPU.
import { existsSync } from "node:fs";
import { createRequire } from "node:module";
import { dirname, join } from "node:path";
import { pathToFileURL } from "node:url";
import type { DeviceKind } from "../runtime/device.ts";

const entryPath = createRequire(import.meta.url).resolve("node-llama-cpp");

/** llama.cpp's source at the version of those builds, as a git bundle. */
export const SOURCE_BUNDLE = join(dirname(entryPath), "..", "llama", "gitRelease.bundle");

const PLATFORM_NAMES: Record<string, string> = { darwin: "mac", win32: "win" };
export const PLATFORM = `${PLATFORM_NAMES[process.platform] ?? process.platform}-${process.arch}`;

async function findBinaryDirectory(name: string): Promise<string | undefined> {
  try {
    const file = createRequire(entryPath).resolve(`@node-llama-cpp/${name}`);
    return (await import(pathToFileURL(file).href)).getBinsDir().binsDir;
  } catch {
    return undefined;
  }
}

/** The library directories for `kind`; empty if no such build is installed for this platform. */
export async function findPrebuiltDirectories(kind: DeviceKind): Promise<string[]> {
  const buildKind = PLATFORM === "mac-arm64" && kind === "cpu" ? "metal" : kind;
  const name = buildKind === "cpu" ? PLATFORM : `${PLATFORM}-${buildKind}`;
  const binaryDirectory = await findBinaryDirectory(name);
  return binaryDirectory ? [join(binaryDirectory, name)].filter(existsSync) : [];
}
