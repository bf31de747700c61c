// Tensor lifetimes. Device memory cannot wait for the garbage collector, so every new tensor belongs to a scope.
import { type Allocation, Tensor } from "./tensor.ts";

let innermost: Scope | undefined;

/** Keeps tensors alive until it is freed. Several scopes may hold one tensor. It may be reused after `free`. */
export class Scope implements Disposable {
  private readonly allocations: Allocation[] = [];

  /** Runs synchronous `body`. This scope holds the tensors in its result, and all others that it created are freed. */
  run<T>(body: () => T): T {
    const outer = innermost;
    const temporaries = new Scope();
    innermost = temporaries;
    try {
      return this.hold(body());
    } finally {
      innermost = outer;
      temporaries.free();
    }
  }

  /** Holds a tensor, or those inside arrays and objects. */
  hold<T>(value: T): T {
    if (value instanceof Tensor) {
      value.allocation.retain();
      this.allocations.push(value.allocation);
    } else if (typeof value === "object" && value !== null && !ArrayBuffer.isView(value)) {
      for (const member of Object.values(value)) this.hold(member);
    }
    return value;
  }

  /** Holds `value` instead of everything that it held so far. */
  replace<T>(value: T): T {
    const previous = this.allocations.splice(0);
    this.hold(value);
    for (const allocation of previous) allocation.release();
    return value;
  }

  free(): void {
    this.replace(undefined);
  }

  [Symbol.dispose](): void {
    this.free();
  }
}

/** Runs synchronous `body`, frees its temporaries, and passes the tensors in its result to the enclosing scope. */
export function withScope<T>(body: () => T): T {
  if (innermost) return innermost.run(body);
  using outermost = new Scope();
  return outermost.run(body);
}

export function holdInCurrentScope(tensor: Tensor): Tensor {
  if (!innermost) throw new Error(`A tensor of shape [${tensor.shape}] was created outside any scope`);
  return innermost.hold(tensor);
}
