-- This comes before each script.

-- run is redis.call, but its error names the command, which Redis's own does not when a
-- permission is missing. It returns true for a key that holds another type than a string.
local function run(command, ...)
  local reply = redis.pcall(command, ...)
  if type(reply) ~= 'table' or not reply.err then return reply end
  if string.find(reply.err, 'WRONGTYPE', 1, true) then return true end
  error({err = reply.err .. ' (the command was ' .. command .. ')'})
end

