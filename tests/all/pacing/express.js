// A path for each way in which express-rate-limit states its quota. The argument is the port.
const { rateLimit } = require("express-rate-limit");
const app = require("express")();

for (const name of ["legacy", "draft-6", "draft-7", "draft-8"]) {
  const isLegacy = name === "legacy";
  const headers = { legacyHeaders: isLegacy, standardHeaders: !isLegacy && name };
  app.post(`/${name}`, rateLimit({ limit: 150, windowMs: 2000, ...headers }), (_, response) => response.send("ok"));
}
app.listen(process.argv[2], "127.0.0.1");
