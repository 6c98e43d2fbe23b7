// The ACL token. It lasts as long as the tab, and leaves it only in a request header.

const KEY = "unmoor-token";

let token = "";
try {
  token = sessionStorage.getItem(KEY) ?? "";
} catch {
  // The browser blocks storage, so the token lasts until a reload.
}

export const currentToken = () => token;

/** @param {string} secret An empty one forgets the token. */
export function setToken(secret) {
  token = secret;
  try {
    if (secret) sessionStorage.setItem(KEY, secret);
    else sessionStorage.removeItem(KEY);
  } catch {
    // As above.
  }
}
