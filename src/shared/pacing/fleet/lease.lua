-- Leases a stretch of a fleet's timeline. Times are microseconds on the store's clock.
--
-- The key is a hash, and each value is a list of whole numbers with a space after each:
--   a member's id   when it was last seen, and its spacing
--   'fleet'         when this was written, when the members were counted, their number, the widest
--                   spacing, the end of the last lease, the end of the line of tickets, and by how much
--                   urgent leases have overtaken that line in all
-- A spacing is three numbers: for each attempt, for each unit of cost, and the reserve.
local LIFETIME, COUNT_INTERVAL = 5000000, 1000000

local key, id = KEYS[1], ARGV[1]
local arguments = {}
for index = 2, #ARGV do
  arguments[index - 1] = tonumber(ARGV[index])
end
local own = {unpack(arguments, 1, 3)}
local assumed_attempt, assumed_unit, assumed_reserve = unpack(arguments, 4, 6)
local horizon, reach, is_urgent = unpack(arguments, 7, 9)
local ticket_length, ticket_wait, ticket_overtaken = unpack(arguments, 10, 12)
local lengths = {unpack(arguments, 13)}
local time = redis.call('TIME')
local now = time[1] * 1000000 + time[2]

-- Gives nil for a value that cannot be read, or that is from the future since the clock was set back.
local function read(text, count)
  local numbers = {string.match(tostring(text), '^' .. string.rep('(%d+) ', count) .. '$')}
  for index, digits in ipairs(numbers) do
    numbers[index] = tonumber(digits)
    if numbers[index] > 2 ^ 53 then return nil end
  end
  if numbers[1] and numbers[1] <= now + COUNT_INTERVAL then return numbers end
end

local function write(field, ...)
  return redis.call('HSET', key, field, string.format(string.rep('%.0f ', select('#', ...)), ...))
end

local fleet = read(redis.pcall('HGET', key, 'fleet'), 9)
if not fleet then
  redis.call('DEL', key)
  fleet = {now, 0, 0, 0, 0, 0, now, now, 0}
end
local _, counted, members, attempt, unit, reserve, leased, line, overtaken = unpack(fleet)
local function tighten(other_attempt, other_unit, other_reserve)
  attempt, unit, reserve = math.max(attempt, other_attempt), math.max(unit, other_unit), math.max(reserve, other_reserve)
end

members = members + write(id, now, unpack(own))
tighten(unpack(own))
if now >= counted + COUNT_INTERVAL then
  counted, members, attempt, unit, reserve = now, 0, 0, 0, 0
  local fields = redis.call('HGETALL', key)
  for index = 1, #fields, 2 do
    local member = read(fields[index + 1], 4)
    if member and now < member[1] + LIFETIME then
      members = members + 1
      tighten(unpack(member, 2))
    else
      redis.call('HDEL', key, fields[index])
    end
  end
end
-- What was leased under a tighter limit could otherwise hold the fleet long after that has gone.
if attempt < fleet[4] or unit < fleet[5] then
  leased, line = math.min(leased, now + horizon), now
end
leased = math.max(leased, now)
line = math.max(line, leased)

local start, length, is_granted = line, 0, false
if assumed_attempt == attempt and assumed_unit == unit and assumed_reserve >= reserve then
  local ahead = line
  if ticket_length > 0 then
    start, ahead = now + ticket_wait + math.max(overtaken - ticket_overtaken, 0), line - ticket_length
    -- This restores the line in a store that has come back empty. A small difference is only the network's delay.
    if start > ahead + horizon then line, ahead = start + ticket_length, start end
  end
  -- The members' shares add up to more than they can lease between two commands. So while all have
  -- work, they stand in line, and that keeps them even. What they leave goes to whoever asks.
  local share = ticket_length > 0 and ticket_length or 2 * horizon / members
  for _, longer in ipairs(lengths) do
    if length < share or ahead + longer <= now + reach then length = longer end
  end
  if length > 0 then
    is_granted = is_urgent == 1 or start <= now + horizon
    if is_urgent == 1 then overtaken = overtaken + length end
    if is_granted then start, leased = leased, leased + length end
    line = math.max(ahead + length, leased)
  end
end

write('fleet', now, counted, members, attempt, unit, reserve, leased, line, overtaken)
redis.call('PEXPIRE', key, math.ceil((line - now + LIFETIME) / 1000))
return {start - now, length, is_granted and 1 or 0, overtaken, members, attempt, unit, reserve}
