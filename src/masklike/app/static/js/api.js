// The HTTP client. Paths are relative, so they inherit the token in the page's URL.

const OFFLINE_MESSAGE =
  "masklike is not running. All saved work is safe: start it again and open the address it prints.";

const createApiError = (message, status) => Object.assign(new Error(message), { status });

export async function requestJson(method, path, body) {
  let response;
  try {
    const headers = body && { "Content-Type": "application/json" };
    response = await fetch(`api/${path}`, { method, headers, body: JSON.stringify(body) });
  } catch {
    throw createApiError(OFFLINE_MESSAGE, 0);
  }
  if (response.ok) return response.status === 204 ? null : response.json();
  const errorBody = await response.json().catch(() => ({}));
  throw createApiError(errorBody.detail ?? "masklike failed. The terminal has the details.", response.status);
}

/** Wrap `send` so that one call runs at a time. Of the calls made meanwhile, only the last runs. */
export function coalesceCalls(send) {
  let pendingArgs = null;
  let activePromise = null;
  async function drain() {
    try {
      while (pendingArgs) {
        const args = pendingArgs;
        pendingArgs = null;
        await send(...args);
      }
    } finally {
      activePromise = null;
    }
  }
  return (...args) => {
    pendingArgs = args;
    activePromise ??= drain();
    return activePromise;
  };
}

/** Discard the error of a request whose failure the next status poll reports. */
export const ignoreError = () => {};
