// State that persists in localStorage. The key prefix contains the format's version.
import { useState } from "preact/hooks";

const KEY_PREFIX = "dpwriter.v1.";

function readStored<T>(key: string): T | undefined {
  return JSON.parse(localStorage.getItem(KEY_PREFIX + key) ?? "null") ?? undefined;
}

export function readAllStored<T>(keyPrefix: string): T[] {
  const keys = Object.keys(localStorage).filter((key) => key.startsWith(KEY_PREFIX + keyPrefix));
  return keys.map((key) => readStored<T>(key.slice(KEY_PREFIX.length)) as T);
}

/** False if the browser's storage is full. */
export function writeStored(key: string, value: unknown): boolean {
  try {
    localStorage.setItem(KEY_PREFIX + key, JSON.stringify(value));
    return true;
  } catch {
    return false;
  }
}

export function removeStored(key: string): void {
  localStorage.removeItem(KEY_PREFIX + key);
}

export function useStored<T>(key: string, initial: T): [T, (value: T) => void] {
  const [value, setValue] = useState(() => readStored<T>(key) ?? initial);
  function set(next: T): void {
    setValue(next);
    writeStored(key, next);
  }
  return [value, set];
}

export function downloadText(name: string, text: string): void {
  const href = URL.createObjectURL(new Blob([text], { type: "application/octet-stream" }));
  Object.assign(document.createElement("a"), { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
