// Writes a run's config.yaml.
import { isDeepStrictEqual } from "node:util";
import { parse, stringify } from "yaml";
import { getRunPaths } from "../../run/directory.ts";
import { replaceFile } from "../../util/files.ts";
import { appendProvenance, backUpUnrecordedFile, CONFLICTS, findTextConflict } from "../../util/overwrite.ts";
import type { JobOptions } from "../../util/progress.ts";
import { loadConfig } from "./load.ts";
import type { Config } from "./schema.ts";

/** The provenance of config.yaml is the run that contains it, even after the run is moved. */
const CONFIG_SOURCE_ID = "run";

/** Stores the resolved config, unless the user has edited the stored one. */
export async function storeConfig(config: Config, options: JobOptions): Promise<void> {
  const path = getRunPaths(config.output).config;
  const storedConfig = await loadConfig(path).catch(() => undefined);
  const text = formatConfig(config);
  if (storedConfig && isDeepStrictEqual(parse(formatConfig(storedConfig)), parse(text))) return;

  const conflict = await findTextConflict(path, CONFIG_SOURCE_ID);
  if (conflict === "unrecorded") await backUpUnrecordedFile(path, options);
  else if (conflict) {
    const message = `${path} ${CONFLICTS.edited}, so it is kept, although this command has other settings`;
    return options.onProgress?.({ type: "warning", message });
  }
  const textWithProvenance = appendProvenance(text, CONFIG_SOURCE_ID, (comment) => `# ${comment}`);
  await replaceFile(path, textWithProvenance);
}

/** `output` is stored as ".", so that a copy of the run never writes into the original. */
function formatConfig(config: Config): string {
  return stringify({ ...config, output: "." }, { aliasDuplicateObjects: false });
}
