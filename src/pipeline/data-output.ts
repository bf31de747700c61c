import { basename, join } from "node:path";
import { getRunPaths } from "../run/directory.ts";
import { COLD_START_FILE } from "../synthesis/build.ts";
import { PROMPTS_FILE } from "../synthesis/filter.ts";
import { hasOtherSource } from "../synthesis/output-files.ts";
import { chooseDefaultPath } from "../util/overwrite.ts";

const OUTPUT_FILES = { build: COLD_START_FILE, filter: PROMPTS_FILE };

/** The default `output` of a data job: `runs/NAME` for its first source, with a numeric suffix if that holds other sources' data. */
export function chooseDataOutput(job: keyof typeof OUTPUT_FILES, sourcePaths: readonly string[]): Promise<string> {
  const name = basename(sourcePaths[0]).replace(/(?<=.)\.\w+(\.gz)?$/i, "");
  return chooseDefaultPath(
    join("runs", name),
    "",
    async (output) => !(await hasOtherSource(join(getRunPaths(output).data, OUTPUT_FILES[job]), sourcePaths)),
  );
}
