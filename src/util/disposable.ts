export interface Closable {
  close(): Promise<void>;
}

/** Adds `Symbol.asyncDispose` to `resource`, so that `await using` closes it. */
export function makeDisposable<T extends Closable>(resource: T): T & AsyncDisposable {
  return Object.assign(resource, { [Symbol.asyncDispose]: () => resource.close() });
}
