// koffi can be configured only before its first library is loaded, so every back end imports it from here.
import koffi from "koffi";
import { getErrorMessage, UnsupportedError } from "../../../util/errors.ts";

// ggml walks graphs recursively, and its kernels keep tiles on the stack.
koffi.config({ sync_stack_size: 8 << 20, async_stack_size: 4 << 20 });

export { koffi };

/** `requirement` describes the library's system dependencies, for the error message if loading fails. */
export function loadLibrary(
  path: string,
  requirement?: string,
  options: { global?: boolean } = {},
): ReturnType<typeof koffi.load> {
  try {
    return koffi.load(path, options);
  } catch (cause) {
    const hint = requirement ? `. It needs ${requirement}` : "";
    throw new UnsupportedError(`${path} could not be loaded: ${getErrorMessage(cause)}${hint}`, { cause });
  }
}
