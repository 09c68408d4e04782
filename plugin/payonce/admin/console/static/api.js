// Calls the admin routes. The token is stored only in this variable, and is sent in a header.

let token = null;

// The routes are under the same prefix as the page.
const ROOT = location.origin + location.pathname.replace(/\/payonce\/console\/?$/, "");
const CONSOLE = "/payonce/console";

class ApiError extends Error {
  // `status` is 0 if payonce itself did not respond.
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

async function callApi(method, path, body, timeoutSeconds = 60) {
  let response, result;
  try {
    response = await fetch(ROOT + path, {
      method,
      headers: { authorization: `Bearer ${token}`, "x-payonce-console": "1" },
      body: body && JSON.stringify(body),
      redirect: "error",
      signal: timeoutSeconds === Infinity ? null : AbortSignal.timeout(timeoutSeconds * 1000),
    });
    result = await response.json();
  } catch {
    const detail = response ? `responded with status ${response.status}` : "does not respond";
    throw new ApiError(`The proxy ${detail}.`, 0);
  }
  if (!result.success) {
    throw new ApiError(
      result.message ?? `The proxy responded ${response.status}.`,
      response.status,
    );
  }
  return result.data;
}
