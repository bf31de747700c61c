import type { LocalSettings } from "../engine/local/settings.ts";
import type { ReaderVersion } from "../model/config/reader-version.ts";
import type { Closable } from "../util/disposable.ts";
import type { JobOptions } from "../util/progress.ts";

export interface ModelJobOptions extends JobOptions {
  /** For models on the local engine. */
  local?: Partial<LocalSettings>;
}

export interface RegistryOptions extends ModelJobOptions {
  /** The file in which chat models' replies are kept. */
  cache?: string;
  /** How the files of scorers, judges and embedders are read. Default: the latest. A resumed run passes its own. */
  modelReaderVersion?: ReaderVersion;
}

/** The part of `ModelRegistry` that memoizes. */
export interface ResourceCache {
  readonly options: RegistryOptions;
  getOrOpen<T extends Closable>(key: unknown, open: () => Promise<T>): Promise<T>;
}
