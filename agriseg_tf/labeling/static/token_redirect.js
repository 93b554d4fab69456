// Adds the access token to a URL that lacks it, such as a link in a report, if this browser has used the token before.

const tokenPath = localStorage.getItem("address");
if (tokenPath && location.pathname === "/") location.replace(tokenPath + location.hash);
