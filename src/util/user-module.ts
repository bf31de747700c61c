import { pathToFileURL } from "node:url";
import { FormatError, getErrorMessage, InputError } from "./errors.ts";

/** Matches a config value that is the path of a user's module. */
export const MODULE_PATH = /\.[cm]?[jt]s$/;

/** The default export of a user's module. */
export async function importDefault<T>(path: string): Promise<T> {
  const module = await import(pathToFileURL(path).href).catch((cause) => {
    throw new InputError(`${path}: ${getErrorMessage(cause)}`, { cause });
  });
  if (module.default === undefined) throw new FormatError(`${path}: there is no default export`);
  return module.default;
}
