import { homedir } from "node:os";
import { extname, resolve } from "node:path";
import { fileURLToPath } from "node:url";

/** The directory of package.json, from src/ and from dist/ alike. */
export const PACKAGE_ROOT = fileURLToPath(new URL("../..", import.meta.url));

/** The file of a child process's entry module, given without an extension: `.ts` in src/, and `.js` in dist/. */
export function resolveEntryPoint(directory: string, moduleName: string): string {
  return resolve(directory, moduleName + extname(import.meta.filename));
}

/** Holds files that can be recreated, such as kernels and benchmark files. */
export function getCacheDirectory(): string {
  const { DPWRITER_CACHE, XDG_CACHE_HOME } = process.env;
  return resolve(DPWRITER_CACHE || resolve(XDG_CACHE_HOME || resolve(homedir(), ".cache"), "dpwriter"));
}
