// The only module that converts a name from the browser to a path.
import { existsSync, readdirSync, realpathSync } from "node:fs";
import { dirname, isAbsolute, join, relative, resolve, sep } from "node:path";
import { InputError, NotFoundError } from "../util/errors.ts";

export class RunsDirectory {
  readonly root: string;

  constructor(root: string) {
    this.root = resolve(root);
  }

  /** The path need not exist. Throws if it escapes the runs directory through ".." or a symbolic link. */
  resolvePath(...parts: string[]): string {
    const path = resolve(this.root, ...parts);
    if (!this.containsPath(path)) throw new InputError(`${parts.join("/")} is outside the runs directory`);
    return path;
  }

  /** Lists a subdirectory, omitting hidden entries and symbolic links that escape the runs directory. */
  listEntries(...parts: string[]): string[] {
    const directory = this.resolvePath(...parts);
    const names = existsSync(directory) ? readdirSync(directory) : [];
    return names.filter((name) => !name.startsWith(".") && this.containsPath(join(directory, name))).sort();
  }

  hasEntry(...parts: string[]): boolean {
    return existsSync(join(this.root, ...parts));
  }

  /** Includes directories that contain only evaluations. */
  listRuns(): string[] {
    return this.listEntries().filter((name) => this.hasEntry(name, "run.json") || this.hasEntry(name, "eval"));
  }

  /** Returns `name`, or throws if no run has it. */
  requireRun(name: string): string {
    if (!this.listRuns().includes(name)) throw new NotFoundError(`There is no run named "${name}"`);
    return name;
  }

  listConfigs(): string[] {
    return this.listEntries().filter((name) => /\.(ya?ml|json)$/i.test(name));
  }

  private containsPath(path: string): boolean {
    const relativePath = relative(resolveSymlinks(this.root), resolveSymlinks(path));
    return relativePath.split(sep)[0] !== ".." && !isAbsolute(relativePath);
  }
}

function resolveSymlinks(path: string): string {
  const parent = dirname(path);
  return existsSync(path) || parent === path
    ? realpathSync(path)
    : join(resolveSymlinks(parent), relative(parent, path));
}
