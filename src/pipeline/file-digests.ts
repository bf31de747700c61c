import { createHash } from "node:crypto";
import { createReadStream } from "node:fs";
import { readdir } from "node:fs/promises";
import { join } from "node:path";

const MODEL_FILE_PATTERN =
  /^(?!optimizer).*\.safetensors$|^(config|checkpoint|tokenizer|tokenizer_config)\.json$|\.jinja$/;

/** The content hash of each file that determines the outputs of the model or checkpoint in `directory`. */
export async function computeFileDigests(directory: string, signal?: AbortSignal): Promise<Record<string, string>> {
  const digests: Record<string, string> = {};
  for (const name of (await readdir(directory)).filter((name) => MODEL_FILE_PATTERN.test(name))) {
    const hash = createHash("sha256");
    for await (const chunk of createReadStream(join(directory, name), { highWaterMark: 2 ** 22 })) {
      signal?.throwIfAborted();
      hash.update(chunk);
    }
    digests[name] = hash.digest("hex").slice(0, 16);
  }
  return digests;
}
