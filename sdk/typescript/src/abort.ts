/** Settles as the promise does, or throws the signal's reason if that comes first. */
export function orAbort<T>(promise: Promise<T>, signal: AbortSignal | undefined): Promise<T> {
  if (signal === undefined) {
    return promise;
  }
  return new Promise((resolve, reject) => {
    const stopListening = onAbort(signal, () => reject(signal.reason));
    promise.then(resolve, reject).finally(stopListening);
  });
}

/** Calls the listener once the signal is aborted, even if it is so already. Gives a function that undoes this. */
export function onAbort(signal: AbortSignal | undefined, listener: () => void): () => void {
  if (signal?.aborted) {
    listener();
  }
  signal?.addEventListener("abort", listener);
  return () => signal?.removeEventListener("abort", listener);
}
